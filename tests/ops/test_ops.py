"""Every rule, and chains of them, against the plain op in value and in gradient."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import TESTS, along, is_split, kinds, on_ranks, rank, shard, world
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES, CLASS_WEIGHTS, SHAPES, TARGET

import spectp
from spectp.testing import assert_shard_equal, dist_specs, shapes, shard_specs


def compare(function, operands, specs, order=1):
    """Runs `function` sharded and plain: with gradients up to `order`, then without."""
    sharded = [shard(t.requires_grad_(), spec) for t, spec in zip(operands, specs, strict=True)]

    def run(tensors):
        torch.manual_seed(1)
        found = [function(*tensors)]
        for _ in range(order if torch.is_grad_enabled() else 0):
            live = [t for t in found if t is not None and t.requires_grad]
            loss = sum(
                (t * torch.randn(t.shape, dtype=t.dtype)).sum() + (t * t).sum() for t in live
            )
            found += torch.autograd.grad(loss, tensors, create_graph=order > 1, allow_unused=True)
        return found

    for mode in (torch.enable_grad, torch.no_grad, torch.no_grad, torch.inference_mode):
        with mode():
            for actual, expected in zip(run(sharded), run(operands), strict=True):
                assert (actual is None) == (expected is None)
                if expected is not None:
                    assert actual.dtype == expected.dtype
                    torch.testing.assert_close(
                        spectp.full_tensor(actual), expected, rtol=1e-6, atol=1e-6
                    )


def check_case(name, specs, order=1):
    torch.manual_seed(0)
    operands = [torch.randn(SHAPES[key], dtype=torch.float64) for key in specs]
    compare(CASES[name], operands, specs.values(), order)


@pytest.mark.parametrize("name", CASES)
@given(count=st.integers(1, 4), data=st.data())
def test_op_matches_the_plain_op(ranks, name, count, data):
    first, *others = inspect.signature(CASES[name]).parameters
    specs = {first: data.draw(shard_specs(SHAPES[first], count))}
    specs |= {key: data.draw(dist_specs(SHAPES[key], count)) for key in others}
    ranks(count, check_case, name, specs)


@pytest.mark.core
@pytest.mark.parametrize(
    "name",
    ["linear", "embedding", "layer_norm", "softmax", "smoothed cross_entropy", "convolution"],
)
@on_ranks(3)
def test_double_backward(name):
    for dim in (0, -1, -2):
        keys = inspect.signature(CASES[name]).parameters
        check_case(name, {key: along(max(dim, -len(SHAPES[key]))) for key in keys}, order=2)


LINKS = {
    "transpose": lambda x: x.transpose(0, -1),
    "fold": lambda x: x.flatten(0, min(1, x.ndim - 1)),
    "halve": lambda x: x.unflatten(-1, (2, -1)) if x.shape[-1] % 2 == 0 else x.unsqueeze(-1),
    "slice": lambda x: x[..., x.shape[-1] // 3 :],
    "double": lambda x: torch.cat([x, x.sin()], -1),
    "center": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(-1),
    "square": lambda x: x @ x.mT.tanh() if x.ndim > 1 else x * x,
    "reduce": lambda x: x.sum(-1) if x.ndim > 1 else x,
    "zero": lambda x: x.clone().__setitem__(0, 0) or x.clone().mul_(2),
}


def check_chain(shape, spec, names):
    def chain(x):
        for name in names:
            x = LINKS[name](x)
        return x

    torch.manual_seed(0)
    compare(chain, [torch.randn(shape, dtype=torch.float64)], [spec])


@pytest.mark.core
@given(
    st.integers(1, 4),
    shapes(),
    st.lists(st.sampled_from(sorted(LINKS)), min_size=2, max_size=6),
    st.data(),
)
def test_chains_of_ops(ranks, count, shape, names, data):
    ranks(count, check_chain, shape, data.draw(shard_specs(shape, count)), names)


def check_redistributions(shape, specs):
    torch.manual_seed(0)
    plain, direction = torch.randn(shape, requires_grad=True), torch.randn(shape)
    tensor = spectp.SpecTensor(plain, spectp.TensorSpec(spectp.ProcessGroup()))
    for spec in specs:
        tensor = tensor.redistribute(spec)
        assert_shard_equal(tensor, plain, spec, rtol=0, atol=0)
        assert torch.equal(spectp.full_tensor(tensor), plain)
    tensor.backward(direction)
    assert type(plain.grad) is torch.Tensor
    assert torch.equal(plain.grad, direction)
    return spectp.local_tensor(tensor).numel()


@pytest.mark.core
@given(count=st.integers(1, 4), shape=shapes(min_size=0), data=st.data())
def test_redistributions_keep_the_value(ranks, count, shape, data):
    specs = data.draw(st.lists(dist_specs(shape, count), max_size=4))
    specs.append(data.draw(shard_specs(shape, count)))
    stored = ranks(count, check_redistributions, shape, specs)
    assert sum(stored) == torch.Size(shape).numel()


STAYS_LOCAL = {
    "add": 0, "activations": 1, "permute": 1, "flatten": 1, "slice": 1, "split": 0, "cat": 1,
    "repeat": 2, "matmul": 0, "attention": 1, "masked attention": 1, "dropout": 2, "write": 1,
    "write a row": 1, "write by index": 2, "in-place views": 0, "pooling": 1, "index_add": 0,
}  # fmt: skip


@on_ranks(3)
def test_rules_keep_results_split_without_communication():
    for name, dim in STAYS_LOCAL.items():
        keys = inspect.signature(CASES[name]).parameters
        operands = [shard(torch.randn(SHAPES[key], requires_grad=True), dim) for key in keys]
        with spectp.record_collectives() as records:
            result = CASES[name](*operands)
        assert is_split(result), name
        assert not records, name


@pytest.mark.core
@on_ranks(2, 4)
def test_cross_entropy_never_gathers_the_logits():
    logits = shard(torch.randn(4, 600, 5, requires_grad=True), 1)
    with spectp.record_collectives() as records:
        F.cross_entropy(
            logits, TARGET, CLASS_WEIGHTS.repeat(100).float(), label_smoothing=0.1
        ).backward()
    assert [record.nbytes for record in records] == [3 * 20 * 4 * (world() - 1)]
    assert is_split(logits.grad)


@pytest.mark.core
@on_ranks(4)
def test_cross_entropy_with_two_axes_on_the_classes():
    spec = spectp.ShardSpec([1, 1], [2, 2], segments=[3, 1])
    logits = torch.randn(3, 6, dtype=torch.float64)
    compare(lambda x: F.cross_entropy(x, torch.tensor([2, 5, 0])), [logits], [spec])


@on_ranks(3)
def test_cross_entropy_with_a_shard_of_masked_classes():
    logits = torch.randn(2, 6, dtype=torch.float64)
    logits[:, :2] = -torch.inf
    compare(lambda x: F.cross_entropy(x, torch.tensor([2, 5])), [logits], [1])


@pytest.mark.core
@on_ranks(2, 3)
def test_bad_arguments_raise_on_every_rank():
    table = shard(torch.randn(7, 4), 0)
    for ids in ([7], [-1]):
        with pytest.raises(IndexError):
            F.embedding(torch.tensor(ids), table)
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(table.t(), torch.tensor([0, 1, 2, 7]))
    for bad in (
        lambda: table + torch.ones(4, 4),
        lambda: table.view(5, 5),
        lambda: table.t() @ table[:1],
    ):
        with pytest.raises(RuntimeError):
            bad()


@torch.library.custom_op("spectp_tests::scale_rows", mutates_args=())
def scale_rows(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * scale[:, None]


@on_ranks(2)
def test_register_op_stops_the_gathering():
    x, scale = torch.randn(5, 3), torch.randn(5)
    with spectp.record_fallbacks() as fallbacks:
        assert_shard_equal(scale_rows(shard(x, 0), scale), x * scale[:, None], spectp.ReplicaSpec())
    ((op, nbytes, location),) = fallbacks
    assert ("scale_rows" in op, nbytes, __file__ in location) == (True, [24, 36][rank()], True)

    spectp.register_op(scale_rows, "rows cols, rows -> rows cols")
    with spectp.record_collectives() as records:
        assert_shard_equal(scale_rows(shard(x, 0), scale), x * scale[:, None], along(0))
    assert not records

    dot_rows = spectp.register_op(lambda a, b: (a * b).sum(0), "k n, k n -> n")
    with spectp.record_collectives() as records:
        torch.testing.assert_close(dot_rows(shard(x, 0), x), (x * x).sum(0))
    assert kinds(records) == ["all_reduce"]
    with pytest.raises(spectp.ShardError, match="pattern"):
        spectp.register_op(torch.outer, "m, n")


@pytest.mark.sweep
def test_a_part_of_torch_s_own_samples():
    """Every 96th op and module, and those that are hard on wrappers. `make sweep` runs them all."""
    hard = (
        "fft.fft polar conj matmul linalg.matrix_rank lu tensor_split unsqueeze native_layer_norm"
    )
    command = [sys.executable, str(TESTS / "torch_samples.py"), "--ranks", "3"]
    result = subprocess.run([*command, "--every", "96", "--also", *hard.split()], check=False)
    assert result.returncode == 0
