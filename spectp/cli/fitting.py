"""`spectp plan --devices`: the layouts that fit, the best first."""

import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import nn

from spectp import devices
from spectp.cli.examples import example_of
from spectp.cli.output import Result, status
from spectp.cli.quantizing import quantizing
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, missing_extra
from spectp.hf.loading import lazy_from_config
from spectp.planner.make import make_plan
from spectp.planner.quantized import as_floats, bulks
from spectp.planner.simulation import lay_out_on_meta
from spectp.planner.sizing.estimator import Degrees, Estimate, Estimator, cost
from spectp.planner.sizing.footprint import ExpertLayers
from spectp.planner.sizing.layer_sampling import sample_layers
from spectp.planner.sizing.suggestions import suggestions, turn_on_checkpointing
from spectp.planner.table import human_bytes, in_columns
from spectp.quantized.finding import quantized_weights
from spectp.spec.mesh import Mesh
from spectp.zero.experts.conventions import Convention
from spectp.zero.experts.finding import find_experts

_HEAD = "tensor context data ZeRO expert weights gradients optimizer activations peak traffic host"


def _inputs(model: Any, options: Namespace) -> dict[str, Any]:
    inputs = example_of(model, options.model, options.batch or 1, options.tokens)
    accepted = inspect.signature(model.forward).parameters
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    has_words = ids is not None and model.get_output_embeddings() is not None
    if options.train and has_words and "labels" in accepted:
        inputs["labels"] = ids
    elif not options.train and "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = 1  # as generate() does
    return inputs


def _with_adapters(model: Any, rank: int) -> nn.Module:
    with missing_extra("trl"):
        import peft
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def _rows_for(convention: Convention, args: Any) -> int:
    routing = convention.routing(args)
    return 0 if routing is None else routing.experts.numel()


def _expert_layers(model: nn.Module) -> ExpertLayers:
    found = find_experts(model)
    return ExpertLayers(
        max((one.convention.count for one in found), default=1),
        frozenset(id(weight) for one in found for weight in one.weights),
        {one.modules[0]: partial(_rows_for, one.convention) for one in found},
    )


@contextmanager
def _estimator(options: Namespace, samples_layers: bool) -> Iterator[Estimator]:
    model = lazy_from_config(options.model, options.dtype, **quantizing(options.quantize))
    more = sample_layers(model) if samples_layers else {}
    quantized, inputs = list(quantized_weights(model)), _inputs(model, options)
    if quantized and options.train and not options.lora:
        raise ShardError("quantised weights cannot be trained: add --lora 16")
    with as_floats(model, quantized):
        named = dict(model.named_parameters())
        packed = {id(named[k]): bulk for k, bulk in bulks(quantized, named).items()}
        alone = ProcessGroup.simulated(Mesh(1))
        lay_out_on_meta(model, make_plan(model, 1, mode="row"), alone)
        if options.checkpointing and not turn_on_checkpointing(model):
            raise ShardError(f"{options.model!r} has no activation checkpointing")
        experts = _expert_layers(model)
        model = _with_adapters(model, options.lora) if options.lora else model
        for module in model.modules():  # train() would look for kernels for the meta device
            module.training = options.train
        on_gpu = options.kernels == "gpu" if options.kernels else bool(devices.count())
        planning = {"mode": options.mode, "sequence_parallel": options.sequence_parallel}
        yield Estimator(
            model, more, inputs, options.train, on_gpu, packed, planning, experts, options.offload
        )


def _code(layout: Degrees, options: Namespace) -> str:
    tensor, context, data, stage, expert = layout
    more = f", mode={options.mode!r}" * (options.mode != "auto")
    more += ", sequence_parallel=True" * options.sequence_parallel
    more += ", offload=True" * options.offload
    degrees = f"tp_degree={tensor}, cp_degree={context}, dp_degree={data}"
    group = f"spectp.ProcessGroup({degrees}{f', ep_degree={expert}' * (expert > 1)})"
    return f"spectp.init_module(model, pg={group}{f', zero_stage={stage}' * (stage > 0)}{more})"


def _row(estimate: Estimate) -> list[str]:
    return [*map(str, estimate.layout), *map(human_bytes, estimate[1:])]


def _answer(estimator: Estimator, options: Namespace) -> Result:
    layouts = estimator.layouts(
        options.devices or (options.tp or 1) * (options.ep or 1), options.tp
    )
    layouts = [layout for layout in layouts if options.ep in (None, layout.expert)]
    if not layouts:
        count = estimator.experts.most
        raise ShardError(
            f"--ep {options.ep} must divide the data x context ranks, and be at most the number of "
            f"experts, of which this model has {count if count > 1 else 'none'}"
        )
    found = sorted(map(estimator.estimate, layouts), key=cost)
    fitting = [one for one in found if options.memory is None or one.peak <= options.memory]
    least = min(found, key=lambda one: one.peak)
    tokens = options.tokens * any(key.endswith("input_ids") for key in estimator.inputs)
    may_checkpoint = options.train and not options.checkpointing
    advice = (
        [] if fitting else [*suggestions(estimator, least, options.memory, tokens, may_checkpoint)]
    )

    def described(one: Estimate) -> dict[str, Any]:
        sizes = {f"{key}_bytes": size for key, size in one._asdict().items() if key != "layout"}
        return one.layout._asdict() | sizes | {"code": _code(one.layout, options)}

    kernels = "gpu" if estimator.on_gpu else "cpu"
    floats = (p for p in estimator.model.parameters() if p.is_floating_point())
    dtype = str(next(floats).dtype).removeprefix("torch.")
    work = "a step of AdamW" if options.train else "a forward pass"
    batch = f"{options.batch or 1} x {tokens} tokens" if tokens else f"{options.batch or 1} samples"
    rows = [_HEAD.split(), *map(_row, fitting or [least])]
    lines = [
        f"A rank's bytes in {work}, on {batch} a data rank, in {dtype}, "
        f"with the {kernels.upper()}'s kernels:",
        *in_columns([row if options.offload else row[:-1] for row in rows]),
    ]
    if fitting:
        lines += [
            "The best, which has least traffic a sample:",
            f"  {_code(fitting[0].layout, options)}",
        ]
    else:
        lines += [f"Nothing fits in {human_bytes(options.memory)}; that layout comes closest."]
        lines += [
            "By the same estimate, any one of these would do:",
            *(f"  {line}" for line in advice),
        ]
    data = {"fits": bool(fitting), "layouts": list(map(described, fitting)), "kernels": kernels}
    return Result(data | {"smallest": described(least), "would_fit": advice}, "\n".join(lines))


def is_asked(options: Namespace) -> bool:
    names = "devices ep memory batch train lora checkpointing offload kernels".split()
    return any(getattr(options, name) for name in names)


def layouts_that_fit(options: Namespace) -> Result:
    options.train |= bool(options.lora or options.checkpointing or options.offload)
    if options.mode == "2.5d" or options.depth or options.plan or options.output:
        raise ShardError(
            "--mode 2.5d, --depth, --plan and --output are about one plan, and do not go with a "
            "search for layouts: use them with --tp alone"
        )
    if options.tp and options.devices and options.devices % options.tp:
        raise ShardError(f"--tp {options.tp} does not divide --devices {options.devices}")
    status(f"tracing {options.model}")
    # Some models count their layers by the config, and need them all.
    with suppress(IndexError, ShardError), _estimator(options, samples_layers=True) as estimator:
        return _answer(estimator, options)
    with _estimator(options, samples_layers=False) as estimator:
        return _answer(estimator, options)
