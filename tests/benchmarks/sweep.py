"""Splits every causal and masked language model family of transformers, and compares it with
itself.

python tests/benchmarks/sweep.py [--ranks 2] [--write docs/models.md] [FAMILY ...]
"""

import argparse
import copy
import sys
import warnings
from pathlib import Path

import torch
import transformers

import spectp

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny_models
from helpers import stored_share

GOOD_SHARE = 0.65
TABLE_HEAD = "| family | kind | result | fullest rank | collectives a step | gathering ops |"


def step(model):
    torch.manual_seed(1)
    output = model(**tiny_models.text_batch())
    (output.logits.square().mean() if output.loss is None else output.loss).backward()
    return output.logits


def differs(actual, expected, floor):
    if actual is None or expected is None:
        return actual is not expected
    error = (spectp.full_tensor(actual.detach()) - expected).abs().max()
    return not error <= 1e-3 * max(expected.abs().max(), floor)


def examine(class_name, options):
    try:
        plain = tiny_models.build(class_name)
        model = copy.deepcopy(plain)
        expected = step(plain).detach()
        gradients = [p.grad for p in plain.parameters()]
        largest = max(grad.abs().max() for grad in gradients if grad is not None)
        if not largest.isfinite():
            return None
    except Exception:
        return None  # transformers itself cannot run it at this size
    plan = spectp.init_module(model, mode=options.mode, sequence_parallel=options.sequence_parallel)
    with spectp.record_collectives() as collectives, spectp.record_fallbacks() as fallbacks:
        logits = step(model)
    wrong = [differs(logits, expected, 0)]
    wrong += [
        differs(p.grad, g, largest / 100)
        for p, g in zip(model.parameters(), gradients, strict=True)
    ]
    if options.verbose and torch.distributed.get_rank() == 0:
        print(plan, *fallbacks, sep="\n")
    return any(wrong), stored_share(model), len(collectives), len(fallbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--write", type=Path, help="a page whose table is replaced")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows, shares, skipped, bad = [], [], 0, 0
    for (family, kind), class_name in sorted(tiny_models.families().items()):
        if options.families and family not in options.families:
            continue
        try:
            getattr(transformers, class_name)  # imported once, not once a rank
        except (AttributeError, ImportError):
            skipped += 1
            continue
        try:
            found = spectp.spawn(examine, options.ranks, class_name, options, timeout=120)
        except Exception as error:
            if options.verbose:
                raise
            bad += 1
            rows.append(f"| {family} | {kind} | CRASH {error!r:.200} | | | |")
        else:
            if None in found:
                skipped += 1
                continue
            wrong, share, collectives, fallbacks = map(max, zip(*found, strict=True))
            bad += wrong
            shares.append(share)
            result = "WRONG" if wrong else "same"
            rows.append(
                f"| {family} | {kind} | {result} | {share:.0%} | {collectives} | {fallbacks} |"
            )
        print(rows[-1], flush=True)
    good = sum(share <= GOOD_SHARE for share in shares)
    summary = (
        f"{len(rows)} models ran on {options.ranks} ranks with transformers "
        f"{transformers.__version__}: "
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
