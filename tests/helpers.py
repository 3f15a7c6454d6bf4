import copy
import functools
import inspect
from pathlib import Path

import torch
from torch import nn

import spectp
from spectp import zero
from spectp.tensor import traded_view
from spectp.tensor.wrapper import is_lazy, stored
from spectp.testing import assert_shard_equal

TESTS = Path(__file__).parent
FORMAT_1 = TESTS / "fixtures" / "checkpoint-1"
BODIES = {}


def _run_body(key, kwargs):
    __import__(key[0])
    torch.manual_seed(0)
    BODIES[key](**kwargs)


def on_ranks(*counts):
    """Makes a test's body run on every rank of a pool, once for each count."""

    def decorate(body):
        key = (body.__module__, body.__name__)
        BODIES[key] = body

        @functools.wraps(body)
        def test(ranks, **kwargs):
            for count in counts:
                ranks(count, _run_body, key, kwargs)

        own = inspect.signature(body).parameters.values()
        pool = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([pool, *own])
        return test

    return decorate


def world():
    return torch.distributed.get_world_size()


def rank():
    return torch.distributed.get_rank()


def along(dim):
    return spectp.ShardSpec([dim], [world()])


def shard(tensor, spec, pg=None):
    """A sharded leaf with the value of `tensor`; `spec` may be a dim."""
    spec = along(spec) if isinstance(spec, int) else spec
    tensor_spec = spectp.TensorSpec(pg or spectp.ProcessGroup(), spec)
    sharded = spectp.SpecTensor(tensor.detach().clone(), tensor_spec)
    return sharded.requires_grad_(tensor.requires_grad)


def is_split(tensor):
    return isinstance(getattr(tensor, "dist_spec", None), spectp.ShardSpec)


def stored_share(model):
    """The part of the model's parameter memory that this rank holds."""
    held = sum(spectp.local_tensor(p).untyped_storage().nbytes() for p in model.parameters())
    return held / sum(p.numel() * p.element_size() for p in model.parameters())


def kept_bytes(model, run):
    """What autograd keeps of `run()`, bar the weights, with the copies that views read from."""
    kept = {}

    def note(tensor):
        if not is_lazy(tensor):
            storage = stored(tensor).untyped_storage()
            kept[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = run()
    for copies in traded_view._COPIES.values():
        for _, traded in copies.values():
            note(traded)
    del result
    for parameter in model.parameters():
        kept.pop(stored(parameter).untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def cut(tensor, dim, pg):
    """`tensor`, split along `dim` by the context ranks."""
    spec = spectp.TensorSpec(pg, spectp.ShardSpec([dim], [pg.cp_world_size()], axes=["cp"]))
    return spectp.SpecTensor(tensor, spec)


def assert_sharded(model, slack=0.2):
    assert stored_share(model) <= 1 / world() + slack


def assert_close(actual, expected, tolerance=1e-4, floor=1e-7):
    """Relative to the largest entry, since sums are taken in another order."""
    assert (actual is None) == (expected is None)
    if expected is not None:
        bound = tolerance * float(expected.detach().abs().max()) + floor
        assert_shard_equal(actual, expected, rtol=0, atol=bound)


def assert_same_gradients(model, plain, **options):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, **options)
        if ours.grad is not None:
            assert spectp.local_tensor(ours.grad).shape == spectp.local_tensor(ours).shape


def assert_same_weights(model, plain, **options):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours, theirs, **options)


def with_twin(plain, **options):
    """A sharded copy of `plain`, and `plain`."""
    model = copy.deepcopy(plain)
    spectp.init_module(model, **options)
    return model, plain


def mlp(width=6, hidden=13):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))


def mlp_pair(**options):
    return with_twin(mlp(), example_inputs=torch.ones(2, 6), **options)


def staged(model, stage, kind=torch.optim.AdamW, pg=None, bucket=2**23, **options):
    if stage in (0, 3):
        model = (zero.ShardedModel if stage else zero.data_parallel)(model, pg)
        return model, kind(model.parameters(), **options)
    optimizer = zero.ShardedOptimizer(model.parameters(), kind, pg, **options)
    wrapped = (
        zero.ShardedDataParallel(model, optimizer, reduce_buffer_size=bucket)
        if stage == 2
        else model
    )
    return wrapped, optimizer


def kinds(records):
    return [record.kind for record in records]


def each(name, values, *, swept, **options):
    """Parametrizes a test, and leaves the values in `swept` to `make sweep`."""
    import pytest  # only here, since `make gpu-check` does without it

    marked = [pytest.param(v, marks=pytest.mark.sweep if v in swept else ()) for v in values]
    return pytest.mark.parametrize(name, marked, **options)
