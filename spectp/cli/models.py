"""The commands that take a model: plan, verify and generate."""

import functools
import json
import os
import shutil
import sys
import time
from argparse import Namespace
from typing import Any

import torch

from spectp import devices
from spectp.cli import fitting
from spectp.cli.examples import example_of
from spectp.cli.output import Result, status
from spectp.cli.quantizing import quantizing
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, missing_extra
from spectp.hf.classes import class_of
from spectp.hf.loading import from_pretrained, lazy_from_config, quantization_note
from spectp.launcher.pool import spawn
from spectp.planner.make import make_plan
from spectp.planner.quantized import as_floats
from spectp.planner.simulation import simulate
from spectp.planner.table import human_bytes
from spectp.quantized.finding import quantized_weights
from spectp.runtime.verify import verify as verify_model

DEFAULT_RANKS = 2
_ADAM_COPIES = 4  # weights, gradients and two moments


def _transformers() -> Any:
    with missing_extra("transformers"):
        import transformers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def plan(options: Namespace) -> Result:
    """`spectp plan`: prints one plan with its memory and traffic, or else the layouts that fit."""
    _transformers()
    if fitting.is_asked(options):
        return fitting.layouts_that_fit(options)
    status(f"planning {options.model}")
    model = lazy_from_config(options.model, options.dtype, **quantizing(options.quantize))
    made = make_plan(
        model,
        options.tp or DEFAULT_RANKS,
        mode=options.mode,
        depth=options.depth,
        plan=options.plan,
        sequence_parallel=options.sequence_parallel,
    )
    if options.output:
        made.save(options.output)
    weights = max(made.bytes_by_rank())
    quantized = list(quantized_weights(model))
    training = weights if quantized else _ADAM_COPIES * weights * fitting.master_widening(model)
    notes = [] if options.quantize else quantization_note(options.model)
    data = {
        "plan": json.loads(made.to_json()),
        "inference_bytes": weights,
        "training_bytes": training,
        "notes": notes,
    }
    what = "for frozen weights, and the adapters on top"
    what = what if quantized else "for float32 weights, gradients and Adam's state"
    lines = [
        str(made),
        *notes,
        f"inference: {human_bytes(weights)} a rank, for weights",
        f"training:  {human_bytes(training)} a rank, {what}",
    ]
    try:
        inputs = example_of(model, options.model, 1, options.tokens)
        with as_floats(model, quantized):
            cost = simulate(model, made, inputs)
    except Exception as error:  # models that branch on their data cannot run without any
        return Result(
            data | {"traffic": None}, "\n".join([*lines, f"traffic: not counted ({error!r:.120})"])
        )
    has_text = any(key.endswith("input_ids") for key in inputs)
    sample = f"one sample of {options.tokens} tokens" if has_text else "one sample"
    lines += [
        f"traffic a rank, counted for {sample}:",
        f"  forward:       {human_bytes(cost.forward_bytes)} in "
        f"{cost.forward_collectives} collectives",
        f"  with backward: {human_bytes(cost.step_bytes)} in "
        f"{cost.step_collectives} collectives, and "
        f"{human_bytes(cost.saved_bytes)} of activations kept",
    ]
    return Result(data | {"traffic": cost._asdict()}, "\n".join(lines))


def _load(options: Namespace) -> Any:
    _transformers()
    has_devices = devices.count() >= options.tp
    return from_pretrained(
        options.model,
        pg=ProcessGroup(depth=options.depth),
        device=devices.own() if has_devices else None,
        dtype=options.dtype or ("auto" if has_devices else torch.float32),
        mode=options.mode,
        plan=options.plan,
        sequence_parallel=options.sequence_parallel,
        **quantizing(options.quantize),
    )


def _on_ranks(work: Any, options: Namespace) -> Any:
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # keeps CUDA asleep until the fork
    _transformers()
    class_of(options.model, {})  # a bad name fails here, once
    quantizing(options.quantize)  # and so does a missing library
    status(f"loading {options.model} on {options.tp} ranks")
    return spawn(work, options.tp, options)[0]


def _verify_on_rank(options: Namespace) -> float:
    model = _load(options)
    if torch.distributed.get_rank() == 0:
        status("comparing with one process")
    return verify_model(model, example_of(model, options.model))


def verify(options: Namespace) -> Result:
    difference = _on_ranks(_verify_on_rank, options)
    text = f"ok: on {options.tp} ranks, outputs and gradients differ by at most {difference:.1e}"
    return Result({"ok": True, "difference": difference}, text)


def _compile_decoding(model: Any, arguments: dict[str, Any]) -> None:
    """The prompt is read once, in eager mode; one graph then serves every token."""
    eager, compiled = model.forward, torch.compile(model.forward, dynamic=False)

    @functools.wraps(eager)
    def forward(*args: Any, **kwargs: Any) -> Any:
        ids = kwargs.get("input_ids")
        return (compiled if ids is None or ids.shape[1] == 1 else eager)(*args, **kwargs)

    model.forward = forward
    arguments["cache_implementation"] = "static"
    if torch.distributed.get_rank() == 0:
        status("compiling")
    calls = iter(range(2))

    def after_three_tokens(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return ids.new_full(ids.shape[:1], next(calls, None) is None, dtype=torch.bool)

    # Stopped early rather than asked for less, so that the cache has its final size.
    model.generate(**arguments, stopping_criteria=[after_three_tokens])


def _generate_on_rank(options: Namespace) -> dict[str, Any]:
    """Loads the model and continues the prompt. The first rank prints the text as it comes."""
    transformers, model = _transformers(), _load(options)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ShardError(
            f"{options.model!r} is a {type(model).__name__}, which does not continue text"
        )
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        raise ShardError(
            f"no tokenizer could be read from {options.model!r}; a folder needs the files that "
            f"tokenizer.save_pretrained writes. {error}"
        ) from error
    if tokenizer.chat_template and not options.raw:
        turns = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    if not inputs["input_ids"].numel():
        raise ShardError("the prompt is empty")
    streams = torch.distributed.get_rank() == 0 and not options.json
    streamer = (
        transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        if streams
        else None
    )
    arguments = {**inputs.to(model.device), "max_new_tokens": options.max_new_tokens}
    arguments |= {"num_beams": 1, "do_sample": bool(options.temperature)}
    arguments |= {"temperature": options.temperature} if options.temperature else {}
    if options.compile:
        _compile_decoding(model, arguments)
    torch.manual_seed(options.seed)
    start = time.perf_counter()
    tokens = model.generate(**arguments, streamer=streamer)[0]
    tokens = tokens[1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
    speed = len(tokens) / (time.perf_counter() - start)
    return {
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "tokens": len(tokens),
        "tokens_per_second": speed,
    }


def generate(options: Namespace) -> Result:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if options.compile and shutil.which(compiler) is None:
        raise ShardError(
            f"--compile needs a C++ compiler, and {compiler!r} was not found: install it, name "
            "another in CXX, or leave --compile out"
        )
    data = _on_ranks(_generate_on_rank, options)
    return Result(data, f"[{data['tokens']} tokens, {data['tokens_per_second']:.1f} a second]")
