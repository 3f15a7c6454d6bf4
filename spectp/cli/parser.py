"""Arguments, exit codes and errors."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any, NoReturn

import torch

from spectp.checkpoint.blocks import parse_size
from spectp.checkpoint.saving import DEFAULT_SHARD_SIZE
from spectp.cli import checkpoints, models, quantizing
from spectp.errors import ShardError
from spectp.planner.make import MODES
from spectp.planner.sizing.timing import PRESETS
from spectp.settings import debugging
from spectp.spec.mesh import MAX_RANKS

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
_DTYPES = ("float32", "bfloat16", "float16")
_MOST_TOKENS, _LEAST_MEMORY = 1 << 24, 10**6  # a bare 80 is not meant as bytes
_PROMPT = "What is gravity?"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"spectp: error: {message} (see '{self.prog} --help')\n")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_RANKS}")
    return int(text)


def _tokens(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([km]?)", re.sub("[,_]", "", text.strip().lower()))
    count = float(found[1]) * 1024 ** " km".index(found[2] or " ") if found else 0
    if not 1 <= count <= _MOST_TOKENS or count % 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a length from 1 to 16M, like 4096 or 32k"
        )
    return int(count)


def _memory(text: str) -> int:
    with suppress(ShardError, OverflowError):
        if (size := parse_size(text)) >= _LEAST_MEMORY:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size like 80GB, 80G or 80GiB")


def _speed(text: str) -> float:
    """Returns bytes a second. As on data sheets, a small b means bits and a capital B bytes."""
    found = re.fullmatch(r"(.*?)(B|b|(?i:bits?))(?:/s|ps)?", text.strip())
    if found and found[2] == "b" and text.islower():
        raise argparse.ArgumentTypeError(
            f"{text!r} may mean bits or bytes: write {found[1].upper()}b/s or {found[1].upper()}B/s"
        )
    with suppress(ShardError, OverflowError):
        if found and (amount := parse_size(found[1])) >= _LEAST_MEMORY:
            return amount / (1 if found[2] == "B" else 8)
    raise argparse.ArgumentTypeError(f"{text!r} is not a speed like 32GB/s, 100Gb/s or 100Gbit")


def _tflops(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _dtype(text: str) -> Any:
    if text not in _DTYPES:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(_DTYPES)}")
    return getattr(torch, text)


def _command(group: Any, name: str, run: Callable[..., Any], summary: str) -> Any:
    parser = group.add_parser(name, help=summary, description=summary)
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON"
    )
    parser.set_defaults(run=run)
    return parser


def _model_command(group: Any, run: Callable[..., Any], summary: str) -> Any:
    parser = _command(group, run.__name__, run, summary)
    parser.add_argument("model", help="a transformers model: a hub name or a folder")
    parser.add_argument(
        "--tp", type=_count, default=models.DEFAULT_RANKS, help="tensor ranks (default: 2)"
    )
    parser.add_argument("--mode", choices=MODES, default="auto")
    parser.add_argument("--depth", type=_count, help="the grid's depth, for --mode 2.5d")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--plan", metavar="FILE", help="follow a saved plan")
    parser.add_argument("--dtype", type=_dtype, help=" or ".join(_DTYPES))
    parser.add_argument("--quantize", choices=quantizing.NAMES, help="the linear layers' weights")
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="spectp",
        description="Tensor parallelism for unmodified PyTorch models.",
        epilog="Exit codes: 0 done, 1 failed, 2 bad usage, 130 interrupted. "
        "SPECTP_DEBUG=1 shows tracebacks.",
    )
    parser.add_argument("--version", action="version", version=f"spectp {version('spectp')}")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    plan = _model_command(
        commands, models.plan, "show a plan, or the layouts that fit; loads no weights"
    )
    plan.add_argument(
        "--tokens", type=_tokens, default=128, help="of a sample, such as 32k (default: 128)"
    )
    plan.set_defaults(tp=None)
    fit = plan.add_argument_group("will it fit?", "Any of these lists layouts instead of a plan.")
    fit.add_argument("--devices", type=_count, help="how many ranks there are")
    fit.add_argument("--ep", "--ep-degree", type=_count, help="expert ranks (default: try all)")
    fit.add_argument("--memory", type=_memory, help="of each, such as 80GB")
    fit.add_argument("--batch", type=_count, help="samples for each data rank (default: 1)")
    fit.add_argument("--train", action="store_true", help="with AdamW (default: inference)")
    fit.add_argument("--lora", type=_count, metavar="RANK", help="train only adapters")
    fit.add_argument("--checkpointing", action="store_true", help="recompute activations")
    fit.add_argument("--offload", action="store_true", help="step the optimizer on the host")
    fit.add_argument("--kernels", choices=("cpu", "gpu"), help="default: this machine's")
    fit.add_argument("--no-master-weights", action="store_true", help="train in --dtype alone")
    fit.add_argument("--all", action="store_true", help="show every layout, not the best five")
    speeds = plan.add_argument_group("on what?", "A preset, and figures that replace its own.")
    speeds.add_argument("--hardware", type=str.lower, choices=PRESETS, help="also sets --memory")
    speeds.add_argument("--devices-per-host", type=_count, metavar="N")
    speeds.add_argument("--link", type=_speed, help="a device's, inside a host, such as 32GB/s")
    speeds.add_argument("--network", type=_speed, help="a host's, to the others, such as 100Gbit")
    speeds.add_argument("--tflops", type=_tflops, help="a device's peak, in the model's dtype")
    plan.add_argument("--output", metavar="FILE", help="save the plan")
    _model_command(commands, models.verify, "start the ranks and compare with one process")
    generate = _model_command(commands, models.generate, "continue a prompt on several ranks")
    # With nargs="?", argparse would not find a prompt that follows an option.
    generate.add_argument("prompt", default=_PROMPT, help=f"default: {_PROMPT}").required = False
    generate.add_argument("--compile", action="store_true", help="decode with torch.compile")
    generate.add_argument("--max-new-tokens", type=_count, default=64)
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="above 0, sample (default: greedy)"
    )
    generate.add_argument("--seed", type=int, default=0)
    generate.add_argument("--raw", action="store_true", help="do not apply the chat template")

    actions = commands.add_parser("checkpoint", help="inspect, check or convert a checkpoint")
    group = actions.add_subparsers(required=True, metavar="ACTION")
    _command(group, "inspect", checkpoints.inspect, "summarise the manifest").add_argument("path")
    _command(group, "check", checkpoints.check, "verify every checksum").add_argument("path")
    merge = _command(group, "merge", checkpoints.convert, "write it with every tensor whole")
    merge.set_defaults(tp=1, plan=None)
    redist = _command(group, "redist", checkpoints.convert, "write it for another layout")
    layout = redist.add_mutually_exclusive_group(required=True)
    layout.add_argument("--tp", type=_count, help="cut evenly for so many tensor ranks")
    layout.add_argument("--plan", metavar="FILE", help="cut as a saved plan says")
    export = _command(group, "export", checkpoints.export, "write a folder for from_pretrained")
    for converter in (merge, redist, export):
        converter.add_argument("path")
        converter.add_argument("target")
        converter.add_argument("--max-shard-size", default=DEFAULT_SHARD_SIZE)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code. An error is printed as one line."""
    options = _parser().parse_args(arguments)
    try:
        result = options.run(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if debugging():
            raise
        message = " ".join(str(error).split()) or repr(error)
        print(f"spectp: error: {message}", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": message}))
        return FAILED
    print(json.dumps(result.data) if options.json else result.text)
    return 0
