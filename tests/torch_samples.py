"""Sweeps torch's OpInfo and ModuleInfo databases: sharded against plain, in value and gradient.

    torch_samples.py [--every N] [--seed N] [--ranks N ...] [--dtypes NAME ...] [--also NAME ...]
                     [--device cuda] [--axis tp | cp]

Importing the databases changes torch's global settings, so this runs in a process of its own.
"""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter
from functools import partial, reduce
from itertools import islice
from operator import or_

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import spectp

SAMPLES, MOST_ELEMENTS = 3, 20_000
LEFT_OUT = {
    "empty": "the values are arbitrary",
    "new_empty": "the values are arbitrary",
    "resize_": "refused",
    "sparse": "needs sparse inputs",
}
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 1e-2}


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Draw(random.Random):
    """A random generator that also says along which axis tensors are cut."""

    def __init__(self, seed, axis):
        super().__init__(seed)
        self.axis, degrees = axis, {f"{axis}_degree": torch.distributed.get_world_size()}
        self.pg = spectp.ProcessGroup(**degrees)


def cut_somewhere(tensor, draw):
    """Along any dim, into any sizes; now and then not at all."""
    if not tensor.ndim or draw.random() < 0.2:
        return tensor
    pg, dim = draw.pg, draw.randrange(tensor.ndim)
    edges = sorted(draw.randint(0, tensor.shape[dim]) for _ in range(pg.world_size() - 1))
    sizes = [
        stop - start for start, stop in zip([0, *edges], [*edges, tensor.shape[dim]], strict=True)
    ]
    options = {"sizes": [draw.choice([None, sizes])], "axes": [draw.axis]}
    spec = spectp.ShardSpec([dim], [pg.world_size()], **options)
    return spectp.SpecTensor(tensor, spectp.TensorSpec(pg, spec))


def widened(tensor):
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact else tensor


def direction(result):
    return torch.randn(result.shape, dtype=result.dtype).to(result.device)


def observe(function, arguments, draw, is_wide, others=()):
    """All that a call on fresh copies makes or changes, gradients included, as plain tensors.

    With a random generator for `draw`, the copies are sharded.
    """

    def fresh(tensor):
        value = (widened(tensor) if is_wide else tensor).detach().clone()
        return (cut_somewhere(value, draw) if draw else value).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, arguments)
    torch.manual_seed(0)
    results = tensors_of(function(*args, **kwargs))
    if live := [result.to_dense() for result in results if result.requires_grad]:
        sum((one * direction(one)).real.sum() for one in live).backward()
    given = [*tensors_of((args, kwargs)), *others]
    grads = [t.grad for t in given if t.is_leaf and t.requires_grad and t.numel()]
    found = (*results, *given, *grads)
    return [None if t is None else spectp.full_tensor(t).detach().to_dense() for t in found]


def assert_alike(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        if ours is None or theirs is None:
            assert ours is theirs, "only one side has a gradient"
            continue
        is_exact = not (theirs.numel() and (theirs.is_floating_point() or theirs.is_complex()))
        scale = 0 if is_exact else max(1, float(theirs.abs().nan_to_num(0, 0).max()))
        bound = scale * TOLERANCES.get(theirs.dtype, 2e-4)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound, equal_nan=True)


def is_usable(arguments):
    tensors = tensors_of(arguments)
    is_small = all(t.layout == torch.strided and t.numel() <= MOST_ELEMENTS for t in tensors)
    return is_small and any(tensor.ndim for tensor in tensors)


def op_cases(op, device, dtype, draw):
    """Each case takes the last two arguments of `observe`."""
    samples = islice(op.sample_inputs(device, dtype, op.supports_autograd, set_seed=False), 100)
    usable = [one for one in samples if is_usable((one.input, one.args, one.kwargs))]
    for sample in draw.sample(usable, min(SAMPLES, len(usable))):
        args, kwargs = arguments = (sample.input, *sample.args), sample.kwargs

        def call(*args, sample=sample, **kwargs):
            return sample.output_process_fn_grad(op(*args, **kwargs))

        forms = [(call, arguments)]
        if op.inplace_variant:
            forms.append((torch.no_grad()(op.inplace_variant), arguments))
        if op.supports_out:
            try:
                out = tree_map_only(
                    torch.Tensor, torch.zeros_like, op(*copy.deepcopy(args), **kwargs)
                )
            except Exception:
                continue
            out = out if isinstance(out, torch.Tensor) else tuple(tensors_of(out))
            forms.append((torch.no_grad()(op.op), (args, kwargs | {"out": out})))
        yield from (partial(observe, *form) for form in forms)


def module_cases(info, device, dtype, draw):
    if info.is_lazy:
        return
    samples = info.module_inputs_func(info, device, dtype, requires_grad=True, training=True)
    usable = [
        (one.constructor_input, (one.forward_input.args, one.forward_input.kwargs))
        for one in samples
        if one.forward_input and is_usable((one.forward_input.args, one.forward_input.kwargs))
    ]
    for made, arguments in draw.sample(usable, min(SAMPLES, len(usable))):
        plain = info.module_cls(*made.args, **made.kwargs).to(device, dtype)

        def run(draw, is_wide, plain=plain, arguments=arguments):
            module = copy.deepcopy(plain).double() if is_wide else copy.deepcopy(plain)
            if draw:
                spectp.init_module(module, pg=draw.pg, mode=draw.choice(["auto", "row", "col"]))
            state = [*module.parameters(), *module.buffers()]
            return observe(module, arguments, draw, is_wide, state)

        yield run


def verdict(case, label, axis):
    try:
        wanted = case(None, False)
    except Exception:
        return "refused by torch"
    try:
        with spectp.record_collectives() as records:
            found = case(Draw(label, axis), False)
        try:
            assert_alike(found, wanted)
        except AssertionError as error:
            if "not close" not in str(error):
                raise
            assert_alike(case(Draw(label, axis), True), case(None, True))
            return f"{label}: differs by rounding, and is right in double precision"
    except spectp.RankError as error:
        raise spectp.RankError(f"in {label}: {error}") from error
    except Exception as error:
        return f"FAILS {label}: {' '.join(repr(error).split()):.300}"
    return "right" if records else "right, with nothing split"


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def sweep(options, dtype):
    """On each rank. Counts the verdicts."""
    warnings.simplefilter("ignore")
    entries = [
        (op.full_name, partial(op_cases, op))
        for op in op_db
        if dtype in op.supported_dtypes(options.device) and not op.name.startswith(tuple(LEFT_OUT))
    ]
    entries += [
        (one.name, partial(module_cases, one)) for one in module_db if dtype.is_floating_point
    ]
    some = entries[options.seed % options.every :: options.every]
    entries = [entry for entry in entries if entry in some or entry[0] in options.also]
    verdicts = Counter()
    for name, make_cases in entries:
        draw = random.Random(f"{options.seed} {name}")
        torch.manual_seed(draw.getrandbits(32)), random.seed(draw.getrandbits(32))
        for number, case in enumerate(make_cases(options.device, dtype, draw)):
            label = f"{name}, seed {options.seed}, case {number}"
            verdicts[verdict(case, label, options.axis)] += 1
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth op and module")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "complex64"])
    parser.add_argument("--also", nargs="+", default=[], help="take these too")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--axis", default="tp", choices=["tp", "cp"])
    options, has_failed = parser.parse_args(), False
    for ranks in options.ranks:
        for name in options.dtypes:
            results = spectp.spawn(sweep, ranks, options, getattr(torch, name), threads=1)
            verdicts = reduce(or_, results)
            print(f"{ranks} ranks, {name}:", flush=True)
            print("".join(f"{count:6} {text}\n" for text, count in verdicts.most_common()), end="")
            has_failed |= any(text.startswith("FAILS") for text in verdicts)
            has_failed |= verdicts["right"] < 0.6 * verdicts.total()  # or little has been tested
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
