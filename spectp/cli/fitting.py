"""`spectp plan --devices`: the layouts that fit, the best first."""

import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from spectp import devices, progress
from spectp.cli import recipes
from spectp.cli.examples import example_of
from spectp.cli.output import Result
from spectp.cli.quantizing import quantizing
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, missing_extra
from spectp.hf.loading import lazy_from_config, quantization_note
from spectp.planner.make import make_plan
from spectp.planner.quantized import as_floats, size_ratios
from spectp.planner.simulation import lay_out_on_meta
from spectp.planner.sizing.estimator import Estimate, Estimator
from spectp.planner.sizing.footprint import ExpertLayers
from spectp.planner.sizing.layer_sampling import sample_layers
from spectp.planner.sizing.suggestions import suggestions, turn_on_checkpointing
from spectp.planner.sizing.timing import PRESETS, Hardware
from spectp.planner.table import human_bytes, in_columns
from spectp.quantized.finding import quantized_weights
from spectp.spec.mesh import Mesh
from spectp.zero.experts.conventions import Convention
from spectp.zero.experts.finding import find_experts

_HEAD = (
    "tensor context data ZeRO expert time weights gradients optimizer activations peak traffic host"
)
_SHOWN = 5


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
    """Builds the model on the meta device, with the adapters and quantisation asked for."""
    model = lazy_from_config(options.model, options.dtype, **quantizing(options.quantize))
    more = sample_layers(model) if samples_layers else {}
    quantized, inputs = list(quantized_weights(model)), _inputs(model, options)
    if quantized and options.train and not options.lora:
        raise ShardError("quantised weights cannot be trained: add --lora 16")
    with as_floats(model, quantized):
        named = dict(model.named_parameters())
        packed = {id(named[k]): ratio for k, ratio in size_ratios(quantized, named).items()}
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
        # peft keeps adapters in float32 by itself.
        has_masters = options.train and not (options.lora or options.no_master_weights)
        widening = master_widening(model) if has_masters else 1
        work = model, more, inputs, options.train, on_gpu, packed, planning, experts
        yield Estimator(*work, _hardware(options, on_gpu), widening, options.offload)


def _preset(options: Namespace, on_gpu: bool) -> str:
    return options.hardware or ("h100" if on_gpu else "cpu")


def _hardware(options: Namespace, on_gpu: bool) -> Hardware:
    given = {"link": options.link, "network": options.network, "per_host": options.devices_per_host}
    given |= dict.fromkeys(("half_flops", "float_flops"), options.tflops and options.tflops * 1e12)
    preset = PRESETS[_preset(options, on_gpu)]
    hardware = preset._replace(**{key: value for key, value in given.items() if value})
    return hardware._replace(per_host=min(hardware.per_host, _ranks(options)))


def _ranks(options: Namespace) -> int:
    return int(options.devices or (options.tp or 1) * (options.ep or 1))


def _dtype_of(model: nn.Module) -> torch.dtype:
    return next(p for p in model.parameters() if p.is_floating_point()).dtype


def master_widening(model: nn.Module) -> int:
    """How many times as large as the model's weights their float32 master copies are."""
    return max(4 // _dtype_of(model).itemsize, 1)


def _row(estimate: Estimate, batch: int) -> list[str]:
    milliseconds = 1e3 * estimate.cost[0] / batch
    time = f"{milliseconds:.3g} ms" if milliseconds < 999 else f"{milliseconds / 1e3:.1f} s"
    return [*map(str, estimate.layout), time, *map(human_bytes, estimate[1:-1])]


def _indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.splitlines()]


def _answer(estimator: Estimator, options: Namespace) -> Result:
    """Estimates every layout, and describes those that fit or else what would make one fit."""
    layouts = estimator.layouts(_ranks(options), options.tp)
    layouts = [layout for layout in layouts if options.ep in (None, layout.expert)]
    if not layouts:
        count = estimator.experts.most
        raise ShardError(
            f"--ep {options.ep} must divide the data x context ranks, and be at most the number of "
            f"experts, of which this model has {count if count > 1 else 'none'}"
        )
    with progress.bar("tracing", layouts, unit="layout") as traced:
        found = sorted(map(estimator.estimate, traced), key=lambda one: one.cost)
    fitting = [one for one in found if options.memory is None or one.peak <= options.memory]
    least = min(found, key=lambda one: one.peak)
    tokens = options.tokens * any(key.endswith("input_ids") for key in estimator.inputs)
    may_checkpoint = options.train and not options.checkpointing
    advice = (
        [] if fitting else [*suggestions(estimator, least, options.memory, tokens, may_checkpoint)]
    )

    dtype, samples = _dtype_of(estimator.model), options.batch or 1
    stored, compute = (torch.float32, dtype) if estimator.widening > 1 else (dtype, None)

    def described(one: Estimate) -> dict[str, Any]:
        sizes = {f"{key}_bytes": getattr(one, key) for key in one._fields[1:-1]}
        forms = {
            "seconds_per_sample": one.cost[0] / samples,
            "code": recipes.one_line(one.layout, options, compute),
            "python": recipes.as_python(one.layout, options, stored, compute),
            "yaml": recipes.as_yaml(one.layout, options, compute),
        }
        return one.layout._asdict() | sizes | forms

    rows = [_row(one, samples) for one in fitting or [least]]
    table = [_HEAD.split(), *(rows if options.all else rows[:_SHOWN])]
    notes = quantization_note(options.model) if not options.quantize else []
    lines = [
        *_assumptions(estimator, options, tokens),
        *notes,
        *in_columns([row if options.offload else row[:-1] for row in table]),
    ]
    if more := len(rows) + 1 - len(table):
        lines.append(f"{more} slower layouts fit too: --all shows them.")
    if fitting:
        best = described(fitting[0])
        lines += ["The fastest, in Python:", *_indented(best["python"])]
        lines += ["and as YAML for spectp.ParallelConfig:", *_indented(best["yaml"])]
    else:
        lines += [f"Nothing fits in {human_bytes(options.memory)}; that layout comes closest."]
        lines += ["By the same estimate, any one of these would do:", *_indented("\n".join(advice))]
    data = {"fits": bool(fitting), "layouts": list(map(described, fitting)), "notes": notes}
    data |= {"kernels": "gpu" if estimator.on_gpu else "cpu", "smallest": described(least)}
    return Result(data | {"would_fit": advice}, "\n".join(lines))


def _assumptions(estimator: Estimator, options: Namespace, tokens: int) -> list[str]:
    name, hardware = _preset(options, estimator.on_gpu), estimator.hardware
    dtype = str(_dtype_of(estimator.model)).removeprefix("torch.")
    dtype += " with float32 master weights" * (estimator.widening > 1)
    work = "a step of AdamW" if options.train else "a forward pass"
    batch = f"{options.batch or 1} x {tokens} tokens" if tokens else f"{options.batch or 1} samples"
    links = f"{human_bytes(hardware.link)}/s inside a host"
    links += f", {human_bytes(hardware.network)}/s between" * (_ranks(options) > hardware.per_host)
    return [
        f"The time a sample and a rank's bytes in {work}, on {batch} a data rank, in {dtype}.",
        f"Hardware: {name}, {hardware.per_host} a host, {links}."
        + " These times are estimates that have not been measured on GPUs." * estimator.on_gpu,
    ]


def is_asked(options: Namespace) -> bool:
    names = "devices ep memory batch train lora checkpointing offload kernels".split()
    names += "all hardware devices_per_host link network tflops no_master_weights".split()
    return any(getattr(options, name) for name in names)


def layouts_that_fit(options: Namespace) -> Result:
    """The entry of this file. It traces a sample of the layers, or if that fails, all of them."""
    options.train |= bool(options.lora or options.checkpointing or options.offload)
    if options.hardware:
        options.kernels = options.kernels or ("cpu" if options.hardware == "cpu" else "gpu")
        options.memory = options.memory or PRESETS[options.hardware].memory
    if options.mode == "2.5d" or options.depth or options.plan or options.output:
        raise ShardError(
            "--mode 2.5d, --depth, --plan and --output are about one plan, and do not go with a "
            "search for layouts: use them with --tp alone"
        )
    if options.tp and options.devices and options.devices % options.tp:
        raise ShardError(f"--tp {options.tp} does not divide --devices {options.devices}")
    # Some models count their layers by the config, and need them all.
    with suppress(IndexError, ShardError), _estimator(options, samples_layers=True) as estimator:
        return _answer(estimator, options)
    with _estimator(options, samples_layers=False) as estimator:
        return _answer(estimator, options)
