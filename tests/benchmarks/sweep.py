"""Splits every family of transformers and diffusers that builds small, and compares it with itself.

python tests/benchmarks/sweep.py [--ranks 2] [--write docs/models.md] [FAMILY or KIND ...]

With --experts, the ranks are expert ranks, and only families with experts in 3-D weights are run.
With --context, they are context ranks, and the share is that of a language model's activations.
"""

import argparse
import copy
import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import diffusers
import huggingface_hub
import torch
import transformers
from torch.utils._pytree import tree_leaves

import spectp
from spectp.planner.exploring import explore

sys.path.insert(0, str(Path(__file__).parents[1]))
import common
import tiny_diffusers
import tiny_models
from helpers import kept_bytes, stored_share

GOOD_SHARE = 0.65
MOST_BYTES = 6 << 30  # some models have small weights and huge activations
TABLE_HEAD = "| family | kind | result | fullest rank | collectives a step | gathering ops |"


def step(model, runs, size):
    """A language model takes a batch. Others are run as the planner found that they can be."""
    torch.manual_seed(1)
    if runs is None:
        output = model(**tiny_models.text_batch(*size))
        (output.logits.square().mean() if output.loss is None else output.loss).backward()
        return [output.logits]
    found = []
    for name, inputs in runs:
        leaves = tree_leaves(model.get_submodule(name)(**copy.deepcopy(inputs)))
        found += [
            t for t in leaves if isinstance(t, torch.Tensor) and t.requires_grad and t.numel()
        ]
    sum(spectp.full_tensor(tensor).sin().mean() for tensor in found).backward()
    return found


def differs(actual, expected, floor):
    if actual is None or expected is None or not expected.numel():
        return (actual is None) != (expected is None)
    error = (spectp.full_tensor(actual.detach()) - expected).abs().max()
    return not error <= 1e-3 * max(expected.abs().max(), floor)


def stacked_experts(model):
    """Told by their classes' names, which spectp itself does not look at."""
    modules = (m for m in model.modules() if "Experts" in type(m).__name__)
    routed = (module for module in modules if "Shared" not in type(module).__name__)
    return [p for module in routed for p in module.parameters(recurse=False) if p.ndim == 3]


def compare(model, runs, expected, options):
    """`model` comes with the gradients that it should get."""
    gradients = [p.grad for p in model.parameters()]
    largest = max(grad.abs().max() for grad in gradients if grad is not None and grad.numel())
    model.zero_grad()
    axis = "ep" if options.experts else "cp" if options.context else "tp"
    pg, plain = spectp.ProcessGroup(**{f"{axis}_degree": options.ranks}), copy.deepcopy(model)
    plan = spectp.init_module(
        model, pg=pg, mode=options.mode, sequence_parallel=options.sequence_parallel
    )
    with spectp.record_collectives() as collectives, spectp.record_fallbacks() as fallbacks:
        outputs = step(model, runs, options.size)
    wrong = [differs(*pair, 0) for pair in zip(outputs, expected, strict=True)]
    wrong += [
        differs(p.grad, g, largest / 100)
        for p, g in zip(model.parameters(), gradients, strict=True)
    ]
    if options.experts:  # Only counts may be gathered, which are far smaller than an expert.
        least = min(p[0].nbytes for p in map(spectp.local_tensor, stacked_experts(model)))
        gathers = (one for one in collectives if (one.kind, one.axis) == ("all_gather", "ep"))
        is_whole = any(len(spectp.local_tensor(p)) == len(p) for p in stacked_experts(model))
        assert not is_whole and all(one.nbytes < least for one in gathers), "experts are not split"
    if options.verbose and any(wrong):
        names = [*range(len(outputs)), *dict(model.named_parameters())]
        print("differ:", *(name for name, one in zip(names, wrong, strict=True) if one))
    if options.verbose and torch.distributed.get_rank() == 0:
        matrices = (line for line in str(plan).splitlines() if ".bias " not in line)
        print(*matrices, [name for name, _ in runs or ()], *dict.fromkeys(fallbacks), sep="\n")
    share = stored_share(model)
    if options.context:
        share = activations(model, options.size) / activations(plain, options.size)
    return any(wrong), share, len(collectives), len(fallbacks)


def activations(model, size):
    torch.manual_seed(1)
    return kept_bytes(model, lambda: model(**tiny_models.text_batch(*size)))


def examine(kind, class_name, options, dtype=torch.float32):
    """The row's result, share, collectives and fallbacks. None if the plain model does not run."""
    try:
        model = (tiny_diffusers.build if kind == "diffusers" else tiny_models.build_somehow)(
            class_name
        )
    except Exception:
        return None
    if options.experts and not stacked_experts(model):
        return None
    model, runs, result = model.double() if dtype == torch.float64 else model, None, "same"
    if kind not in ("causal", "masked"):
        found, names = explore(model.eval()), {sub: name for name, sub in model.named_modules()}
        runs = [(names[module], inputs) for module, inputs in found.runs]
        result = "same" if len(runs) == 1 and not found.problem else "same, in parts"
    try:
        plain = copy.deepcopy(model)
        expected = [tensor.detach() for tensor in step(plain, runs, options.size)]
        gradients = [p.grad for p in plain.parameters() if p.grad is not None]
        if not gradients or not all(t.isfinite().all() for t in (*expected, *gradients)):
            return None
    except Exception:
        if not options.size or options.size[1] <= 32:
            return None
        options.size = 2, options.size[1] // 2  # for a short table of positions
        return examine(kind, class_name, options, dtype)
    for parameter, twin in zip(model.parameters(), plain.parameters(), strict=True):
        parameter.grad = twin.grad
    found = spectp.spawn(
        compare, options.ranks, model, runs, expected, options, timeout=120, threads=1
    )
    wrong, *figures = map(max, zip(*found, strict=True))
    if wrong and dtype != torch.float64:  # rounding may have tipped a ReLU or a router
        again = examine(kind, class_name, options, torch.float64)
        if again and again[0] != "WRONG":
            return f"{result}, in float64", *figures
    return "WRONG" if wrong else result, *figures


def examine_apart(job):
    """In a process of its own, which a model cannot spoil for the next."""
    try:
        limit = resource.setrlimit, (resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), *limit) as pool:
            return pool.submit(examine, *job).result()
    except Exception as error:
        if job[-1].verbose:
            raise
        return f"CRASH {error!r:.200}", 1, "", ""


def mentions_experts(class_name):
    with suppress(Exception):
        return "xpert" in repr(getattr(transformers, class_name).config_class().to_dict())
    return False


def report_context(rows, shares, bad, options):
    most = 1 / options.ranks + 0.2
    good = sum(share <= most for share in shares)
    summary = (
        f"{len(rows)} language models ran on {options.ranks} context ranks: {bad} wrong, crashing "
        f"or above one process, {good} with at most {most:.0%} of its activations."
    )
    print(summary)
    if options.write:
        table = "\n".join(
            [TABLE_HEAD.replace("gathering ops", "ops that move data"), "|---" * 6 + "|", *rows]
        )
        common.publish(options.write.name, "context", f"{summary}\n\n{table}")
    sys.exit(bool(bad))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--context", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--write", type=Path, help="a page whose table is replaced")
    options = parser.parse_args()
    options.size = (2, 128) if options.context else ()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some configs would fetch their parts
    diffusers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    rows, shares, skipped, bad = [], [], 0, 0
    every = sorted(tiny_models.families().items()) + sorted(tiny_models.other_families().items())
    every += [((name, "diffusers"), name) for name in tiny_diffusers.class_names()]
    every = [one for one in every if not options.families or {*one[0]} & {*options.families}]
    every = [one for one in every if not options.experts or mentions_experts(one[1])]
    every = [one for one in every if not options.context or one[0][1] in ("causal", "masked")]
    tiny_models.build("LlamaModel"), tiny_diffusers.build("FluxTransformer2DModel")  # the imports
    jobs = [(kind, class_name, options) for (_, kind), class_name in every]
    with ProcessPoolExecutor(
        1 if options.verbose else 2, multiprocessing.get_context("fork")
    ) as pool:
        for ((family, kind), _), found in zip(every, pool.map(examine_apart, jobs), strict=True):
            if found is None:
                skipped += 1
                continue
            result, share, collectives, fallbacks = found
            bad += not result.startswith("same") or (options.context and share > 1)
            shares.append(share)
            rows.append(
                f"| {family} | {kind} | {result} | {share:.0%} | {collectives} | {fallbacks} |"
            )
            print(rows[-1], flush=True)
    if options.context:
        report_context(rows, shares, bad, options)
    good = sum(share <= GOOD_SHARE for share in shares)
    summary = (
        f"{len(rows)} models ran on {options.ranks} ranks with transformers "
        f"{transformers.__version__} and diffusers {diffusers.__version__}: "
        f"{bad} wrong or crashing, {good} with at most {GOOD_SHARE:.0%} of the "
        "parameters on a rank. "
        f"{skipped} more do not build or run at this size even unsharded."
    )
    print(summary)
    if options.write:
        kept = options.write.read_text().partition("## Results")[0]
        table = "\n".join([TABLE_HEAD, "|---" * 6 + "|", *rows])
        options.write.write_text(f"{kept}## Results\n\n{summary}\n\n{table}\n")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
