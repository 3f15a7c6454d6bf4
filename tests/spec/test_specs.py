import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectp import ComputePattern, ComputeSpec, ReplicaSpec, ShardError, ShardSpec
from spectp.spec.cut import Cut
from spectp.spec.mesh import Mesh
from spectp.spec.specs import spec_of
from spectp.testing import dist_specs, shapes


def owners(cut):
    return [owner for owner, length in cut.all_runs for _ in range(length)]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(1, 4), st.data())
def test_a_cut_is_its_list_of_owners(period, repeat, data):
    listed = period * repeat
    cut = Cut.from_runs(3, [(owner, 1) for owner in period], repeat)
    assert owners(cut) == listed
    assert cut == Cut.from_runs(3, [(owner, 1) for owner in listed])
    assert cut == Cut.from_segments(cut.segments, cut.repeat)
    assert cut.scaled(3).coarsened(3) == cut
    start, stop, step = data.draw(st.slices(len(listed))).indices(len(listed))
    if step > 0:
        assert owners(cut.window(start, stop, step)) == listed[start:stop:step]


@given(shapes(), st.integers(1, 6), st.data())
def test_specs_resolve_and_serialise(shape, count, data):
    spec, mesh = data.draw(dist_specs(shape, count)), Mesh(count)
    again = ShardSpec.from_dict(json.loads(json.dumps(spec.to_dict())))
    assert again == spec == pickle.loads(pickle.dumps(spec))
    assert hash(again) == hash(spec)
    layout = spec.resolve(shape, mesh)
    assert spec_of(layout, len(shape), mesh).resolve(shape, mesh) == layout


def test_small_dims_leave_empty_shards():
    layout = ShardSpec([0], [4]).resolve((2, 3), Mesh(4))
    found = [layout.local_shape((2, 3), Mesh(4), rank) for rank in range(4)]
    assert found == [(1, 3), (1, 3), (0, 3), (0, 3)]


def test_specs_are_immutable_values():
    compute = ComputeSpec(ComputePattern.TP1D, output_replicate=True)
    assert ComputeSpec.from_dict(compute.to_dict()) == compute
    assert (
        len({ShardSpec([0], [2]), ShardSpec((0,), (2,)), ShardSpec([1], [2]), ReplicaSpec()}) == 3
    )
    with pytest.raises(AttributeError):
        ShardSpec([0], [2]).dims = (1,)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ShardSpec([0, 1], [2]), "one entry"),
        (lambda: ShardSpec(0, 2), "list of integers"),
        (lambda: ShardSpec([0], [0]), "at least 1"),
        (lambda: ShardSpec([0], [2], sizes=[[1, 2, 3]]), "each of 2 ranks"),
        (lambda: ShardSpec([2], [2]).resolve((4, 4), Mesh(2)), "splits dim 2"),
        (lambda: ShardSpec([0], [3]).resolve((4,), Mesh(2)), "multiply to 2"),
        (lambda: ShardSpec([0], [2], sizes=[[1, 2]]).resolve((4,), Mesh(2)), "must make 4"),
        (lambda: ShardSpec([0], [2], axes=["row"]).resolve((4,), Mesh(2)), "no axis 'row'"),
        (lambda: Mesh(6, depth=2), "2, 8, 18"),
    ],
)
def test_bad_specs_say_what_is_wrong(make, words):
    with pytest.raises(ShardError, match=words):
        make()
