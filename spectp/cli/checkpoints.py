"""The `spectp checkpoint` commands."""

import os
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path

from spectp import checkpoint
from spectp.checkpoint.offline import export_saved
from spectp.cli.output import Result, reporting, status
from spectp.hf.loading import lazy_pretrained
from spectp.planner.plan import Plan


def inspect(options: Namespace) -> Result:
    summary = checkpoint.inspect(options.path)
    return Result(summary, "\n".join(f"{key}: {value}" for key, value in summary.items()))


def check(options: Namespace) -> Result:
    with reporting("checking") as progress:
        checkpoint.check(options.path, progress=progress)
    return Result({"ok": True}, "ok: every checksum matches")


def convert(options: Namespace) -> Result:
    plan = options.plan and Plan.load(options.plan)
    settings = {"plan": plan, "max_shard_size": options.max_shard_size}
    with reporting("writing") as progress:
        checkpoint.redist(options.path, options.target, options.tp, progress=progress, **settings)
    return inspect(Namespace(path=options.target))


def export(options: Namespace) -> Result:
    status(f"writing {options.target}")
    with ExitStack() as stack:
        model = None
        if Path(options.path, "config.json").is_file():
            with suppress(ImportError, ValueError):  # a model's own code is not run for this
                model = stack.enter_context(lazy_pretrained(os.fspath(options.path)))
        files = export_saved(options.path, options.target, options.max_shard_size, model)
    is_described = any(name.endswith("config.json") for name in files)
    note = "" if is_described else "\nThe checkpoint has no config.json: add the model's."
    return Result({"files": files}, f"wrote {', '.join(files)}{note}")
