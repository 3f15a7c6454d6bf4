"""Quantised layers: the library's own results, from a share of its bytes."""

import copy
import warnings

import pytest
import torch
from helpers import (
    assert_close,
    assert_same_gradients,
    is_split,
    kinds,
    on_ranks,
    rank,
    world,
)
from quantizers import (
    QUANTIZERS,
    TORCHAO,
    assert_same_bits,
    assert_shared_out,
    held_bytes,
    in_formats,
    network,
)
from torch import nn
from torch.utils._pytree import tree_map_only
from torchao.quantization import quantize_

import spectp
from spectp import zero

NO_BACKWARD = {"int4-packed"}


def split(format, **options):
    """A split network, and the same in one piece."""
    sizes = {key: options.pop(key) for key in ("width", "hidden") if key in options}
    model, plain = network(format, **sizes), network(format, **sizes)
    spectp.init_module(model, example_inputs=batch(plain), **options)
    return model, plain


def batch(plain):
    return torch.randn(2, 4, plain[0].in_features, generator=torch.Generator().manual_seed(1))


def assert_same_results(model, plain, format):
    x = batch(plain)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    ours, theirs = model(inputs[0]), plain(inputs[1])
    assert_close(ours, theirs)
    if format not in NO_BACKWARD:
        for result in (ours, theirs):
            (result * x).sum().backward()
        assert_close(inputs[0].grad, inputs[1].grad)
        assert_same_gradients(model, plain)
    with torch.no_grad():
        assert_close(model.eval()(x), plain.eval()(x), 1e-2 if format == "nf4-repacked" else 1e-4)


@in_formats(*QUANTIZERS.keys() - {"int8-tensor", "int4-dynamic", "nf4"})
@on_ranks(2, 3)
def test_a_format_gives_its_librarys_results(format):
    model, plain = split(format, width=256, hidden=768)
    assert_same_results(model, plain, format)
    assert held_bytes(model) < held_bytes(plain) * (0.55 if world() == 2 else 0.46)
    assert_same_bits(model, network(format, 256, 768))


@in_formats("int8-groups", "nf4-double")
@on_ranks(4)
def test_every_mode(format):
    for options in [{"mode": m} for m in ("row", "col", "2.5d")] + [{"sequence_parallel": True}]:
        model, plain = split(format, width=256, hidden=512, **options)
        assert_shared_out(model, plain)
        assert_same_results(model, plain, format)


@in_formats("int4-packed", "nf4-double")
@on_ranks(3)
def test_slices_narrower_than_a_block(format):
    sizes = [(64, 64), (96, 32)] + [(40, 24)] * (format not in (*TORCHAO, "nf4-repacked"))
    for (width, hidden), mode in ((size, mode) for size in sizes for mode in ("auto", "row")):
        model, plain = split(format, width=width, hidden=hidden, mode=mode)
        assert_same_bits(model, plain)
        if format == "nf4-repacked" and width % 64:
            model.eval = plain.eval = model.train  # the library cannot repack these
        if "dynamic" in format:  # one layer's last bit may tip how the next rounds its input
            for index in (0, 2):
                assert_close(model[index](x := batch(plain[index:])), plain[index](x))
        else:
            assert_same_results(model, plain, format)


@pytest.mark.parametrize(
    ("format", "expected"),
    [("int8", ["all_reduce"]), ("nf4", ["all_reduce"]), ("llm-int8", ["all_gather"] * 2)],
)
@on_ranks(2)
def test_only_formats_that_read_whole_rows_gather(format, expected):
    model, plain = split(format)
    with spectp.record_collectives() as records, spectp.record_fallbacks() as fallbacks:
        model(batch(plain))
    assert kinds(records) == expected and not fallbacks


@in_formats("int8", "int4-packed", among=TORCHAO)
@on_ranks(2, 3)
def test_quantising_after_the_split(format):
    model, plain = split(None, width=256, hidden=768)
    for one in (model, plain):
        QUANTIZERS[format](one)
    assert_same_bits(model, plain)
    assert held_bytes(model) < held_bytes(plain) * (0.55 if world() == 2 else 0.46)
    assert_same_results(model, plain, format)


@in_formats("int8", "nf4-double")
@on_ranks(2)
def test_quantising_a_lazy_model(format):
    with spectp.ShardInitContext(lazy=True):
        model = network(format)
    spectp.init_module(model, example_inputs=torch.ones(2, 128))
    assert_shared_out(model, plain := network(format))
    assert_same_bits(model, plain)


@in_formats("float8", "nf4-double")
@on_ranks(2, 4)
def test_under_zero_3(format):
    model, plain = split(format, pg=spectp.ProcessGroup(tp_degree=world() // 2), hidden=512)
    model = zero.ShardedModel(model)
    assert_same_bits(model, plain)
    assert_shared_out(model, plain)
    assert_same_results(model, plain, format)


@pytest.mark.core
@on_ranks(2)
def test_float8_travels():
    assert_same_bits(*split("float8"))


@in_formats("int4", "nf4-repacked")
@on_ranks(2)
def test_copies_and_casts(format):
    model, plain = split(format)
    assert_same_results(model, plain, format)
    twin = copy.deepcopy(model).to("cpu").float().train()
    twin.zero_grad()
    assert_shared_out(twin, fresh := network(format))
    assert_same_results(twin, fresh, format)
    assert spectp.verify(model, batch(plain)) < 1e-5


@in_formats("int4", "llm-int8", among=[*TORCHAO, "llm-int8"])
@on_ranks(2)
def test_load_state_dict(format):
    model, other = split(format)[0], network(format, seed=1)
    model.load_state_dict(other.state_dict())
    assert_same_bits(model, other)


@in_formats("int8", "nf4")
@on_ranks(2)
def test_no_dequantised_copy_waits_for_backward(format):
    model, plain = split(format, width=256, hidden=640)
    before, saved = held_bytes(model), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        result = model(batch(plain).requires_grad_())
    assert result.requires_grad and max(saved) <= 8 * 640 and held_bytes(model) == before


@on_ranks(2)
def test_backward_from_a_split_result_where_the_library_has_none():
    model, plain = split("int4-packed", mode="col")
    result = model[0](x := batch(plain).requires_grad_())
    torch.autograd.backward([result], [torch.ones(result.shape)])
    columns = plain[0](torch.eye(128)) - plain[0].bias
    assert is_split(result)
    assert_close(x.grad, columns.sum(1).expand(x.shape))


@on_ranks(2)
def test_embeddings_and_casts():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(256, 128), nn.Linear(128, 256))
        quantize_(model[0], TORCHAO["int4"], lambda *_: True)
        return QUANTIZERS["int8"](model)

    model, plain, ids = make(), make(), torch.arange(0, 256, 50)
    spectp.init_module(model, example_inputs=ids)
    assert_shared_out(model, plain)
    assert_close(model(ids), plain(ids))
    assert_close(
        *(one[1].bfloat16()(torch.ones(2, 128).bfloat16()) for one in (model, plain)), 0.02
    )


@pytest.mark.sweep
@in_formats("int8", "nf4-double", "llm-int8")
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(2)
def test_compiled_as_one_graph(format, stage):
    torch.compiler.reset()
    model, plain = split(format, pg=spectp.ProcessGroup(tp_degree=1 if stage else 2))
    model = zero.ShardedModel(model) if stage else model
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not stage)
    x = batch(plain)
    if format not in NO_BACKWARD:
        for one in (compiled, plain):
            (one(x) * x).sum().backward()
        assert_same_gradients(model, plain)
    with torch.no_grad():
        assert_close(compiled(x[:1, :1]), plain(x[:1, :1]))


@in_formats()
@on_ranks(2)
def test_through_inductor(format):
    torch.compiler.reset()
    model, plain = split(format)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        for x in (batch(plain), batch(plain)[:1, :1]):
            assert_close(compiled(x), plain(x))


class Halves(torch.Tensor):
    """A library's weight: one int8 code for each element, and a scale for each row."""

    def __new__(cls, codes, scales):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)
        self.codes, self.scales = codes, scales
        return self

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scales)
        return op(*tree_map_only(cls, lambda t: t.codes * t.scales, args), **kwargs or {})


class Taught(Halves):
    pass


class TaughtFormat(spectp.QuantizedFormat, of=Taught):
    dims = {"codes": (0, 1), "scales": (0, None)}  # noqa: RUF012

    @classmethod
    def take(cls, weight, module):
        return cls(weight.shape), {"codes": weight.codes, "scales": weight.scales}

    def build(self, parts, ranges):
        return Taught(**parts)


def homemade(kind, seed=0):
    model = network(seed=seed)
    for layer in (model[0], model[2]):
        scales = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        codes = (layer.weight.detach() / scales).round().to(torch.int8)
        layer.weight = nn.Parameter(kind(codes, scales), requires_grad=False)
    return model


@pytest.mark.parametrize("mode", ["auto", "row", "col"])
def test_an_unknown_format_stays_whole_with_one_warning(mode, tmp_path):
    def job():
        model, plain = homemade(Halves), homemade(Halves)
        with warnings.catch_warnings(record=True) as caught:
            spectp.init_module(model, mode=mode, example_inputs=batch(plain))
        assert ["format of Halves" in str(one.message) for one in caught] == [True] * (rank() == 0)
        assert type(model[0].weight) is Halves
        assert_same_results(model, plain, None)
        spectp.checkpoint.save(tmp_path, model)
        spectp.checkpoint.load(tmp_path, other := homemade(Halves, seed=1))
        assert_same_bits(other, plain)

    spectp.spawn(job, 2, threads=1)


@on_ranks(2)
def test_a_plan_may_not_cut_an_unknown_format():
    with pytest.raises(spectp.ShardError, match=r"0\.weight.*Halves.*cannot split"):
        spectp.init_module(homemade(Halves), mode="row", plan={"0": "col"})


@on_ranks(2, 3)
def test_a_format_can_be_added():
    model, plain = homemade(Taught), homemade(Taught)
    spectp.init_module(model, example_inputs=batch(plain))
    assert_shared_out(model, plain)
    assert_same_results(model, plain, None)
    assert type(spectp.local_tensor(model[0].weight)) is Taught


@on_ranks(2)
def test_the_first_ranks_values_win():
    model = network("int8", seed=rank())
    spectp.init_module(model, mode="row")
    assert_same_bits(model, network("int8"))


def test_a_plan_counts_quantised_bytes_and_can_be_saved(tmp_path):
    model = network("nf4")
    plan = spectp.make_plan(model, 2, example_inputs=batch(model))
    assert sum(plan.bytes_by_rank()) == pytest.approx(held_bytes(model), rel=0.05)
    plan.save(tmp_path / "plan.json")
    assert spectp.Plan.load(tmp_path / "plan.json") == plan
