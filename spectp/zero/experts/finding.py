"""Finds the modules that hold experts, by trying them out. It sees no names.

A candidate owns 3-D weights of one length. It is run on a few tokens and on stand-ins for its
weights: once as it is, and once as expert ranks would run it. Only if both give the same result is
it taken for experts. That rules out any that mixes tokens, drops some or draws random numbers.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.planner.exploring import build_of
from spectp.planner.quantized import as_floats
from spectp.planner.restoring import restoring
from spectp.planner.trace import drop_our_hooks
from spectp.quantized.finding import quantized_weights
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE
from spectp.spec.mesh import Mesh
from spectp.tensor import own_experts
from spectp.tensor.arguments import Args
from spectp.tensor.placement import install, is_tied_by_memory
from spectp.zero.experts.conventions import Convention, conventions, weighted_sum

_EXPERT_STRIDE = 16  # torch's grouped product wants each matrix aligned
_PARAMETERS_ALONE = nn.ParameterList, nn.ParameterDict  # which are trained beside a model
_IS_CHECKED = ContextVar("is_checked", default=False)


class Experts(NamedTuple):
    """A module of experts, within any wrappers that pass the same trial, as adapters do."""

    modules: list[nn.Module]  # from the innermost
    parent: nn.Module | None  # of the outermost
    convention: Convention
    width: int  # of a token
    weights: list[Tensor]  # those with a slice for each expert


class _Candidate(NamedTuple):
    """A guess at how a module is called, and at which of its weights are split by experts."""

    convention: Convention
    width: int
    names: list[str]


def _noise(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32).sub_(0.5).mul_(4)


def _placeholder(shape: Sequence[int], noise: Callable[..., Tensor]) -> Tensor:
    """A weight for the trial. A 3-D one's slices overlap, so it takes one expert's memory."""
    if len(shape) != 3:
        return noise(*shape).div_(max(shape[1:], default=1) ** 0.5)
    values = noise(shape[0] * _EXPERT_STRIDE + shape[1] * shape[2]).div_(max(shape[1:]) ** 0.5)
    return values.as_strided(shape, (_EXPERT_STRIDE, shape[2], 1))


@contextmanager
def _with_placeholders(module: nn.Module, noise: Callable[..., Tensor]) -> Iterator[None]:
    """Within the context, `module` trains, on the CPU, and with nothing of ours on it."""
    with restoring(module), torch.autocast("cpu", enabled=False), _torch.compiler_off():
        for sub in module.modules():
            sub.training = True
            drop_our_hooks(sub)
            getattr(vars(sub).get("forward"), "remove_from_module", bool)()
            parameters, buffers = _torch.tensor_tables(sub)
            for key, one in (item for item in parameters.items() if item[1] is not None):
                parameters[key] = nn.Parameter(_placeholder(one.shape, noise), False)
            for key, one in (item for item in buffers.items() if item[1] is not None):
                buffers[key] = (
                    _placeholder(one.shape, noise) if one.is_floating_point() else one.cpu()
                )
        with torch.inference_mode(False), torch.no_grad():
            yield


@contextmanager
def _as_rank(module: nn.Module, names: Sequence[str], shares: Cut, rank: int) -> Iterator[range]:
    """Leaves `module` with the experts of one simulated rank, and yields their numbers."""
    pg = ProcessGroup.simulated(Mesh(1, shares.parts, ep=shares.parts), rank)
    own = own_experts.own_range(shares, rank)
    with restoring(module):
        for name in names:
            path, _, key = name.rpartition(".")
            table = _torch.tensor_tables(module.get_submodule(path))[0]
            shard = table[key][own.start : own.stop]
            table[key] = nn.Parameter(torch.empty(0), False)
            install(table[key], shard, pg, WHOLE.by_experts(shares), None)
        yield own


def _is_same_on_ranks(
    module: nn.Module, candidate: _Candidate, noise: Any, is_wrapper: bool
) -> bool:
    """A wrapper may compute with all experts' weights, so it is never run on more than a rank's."""
    convention, width, names = candidate
    shares = Cut.even(convention.count, max(2, -(-convention.count // 2)))
    ranks = [0] if is_wrapper else [0, shares.parts - 1]
    tried = [expert for rank in ranks for expert in own_experts.own_range(shares, rank)]
    args: Args = convention.example(noise, width, tried)
    inspect.signature(module.forward).bind(*args)
    tokens, chosen, weights = convention.routing(args)  # type: ignore[misc]
    copies = _torch.tree_map_only(Tensor, torch.clone, args)
    expected, results = None if is_wrapper else module(*copies), None
    for rank in ranks:
        with _as_rank(module, names, shares, rank) as own:
            expected = own_experts.compute(module, *copies) if is_wrapper else expected
            pairs = ((chosen >= own.start) & (chosen < own.stop)).nonzero(as_tuple=True)
            rows = own_experts.compute(convention.run, module, tokens[pairs[0]], chosen[pairs], own)
        results = rows.new_zeros(*chosen.shape, rows.shape[1]) if results is None else results
        results[pairs] = rows
    assert results is not None and expected is not None
    found = weighted_sum(results, weights)
    if convention.shaped(found).shape != expected.shape:
        return False
    compared = torch.isin(chosen, torch.tensor(tried)).all(1).nonzero().flatten()
    wanted = getattr(expected, "part", expected).flatten(0, -2)[compared]
    return bool((found[compared] - wanted).abs().max() < 1e-3 * wanted.abs().max())


def _first_passing(
    module: nn.Module, candidates: Sequence[_Candidate], is_wrapper: bool
) -> _Candidate | None:
    noise = partial(_noise, torch.Generator().manual_seed(0))
    with torch.device("cpu"), _with_placeholders(module, noise):
        for candidate in candidates:
            with suppress(Exception):  # the module's own, for arguments that it cannot take
                if _is_same_on_ranks(module, candidate, noise, is_wrapper):
                    return candidate
    return None


def _stacks(module: nn.Module) -> list[Tensor]:
    """`module`'s own parameters that could be a matrix for each expert."""
    lists = getattr(module, "parametrizations", {})
    holders = [] if isinstance(module, ParametrizationList) else [module, *lists.values()]
    own = (parameter for holder in holders for parameter in holder.parameters(recurse=False))
    return [p for p in own if p.ndim == 3 and min(p.shape) > 1 and p.is_floating_point()]


def _try_out(module: nn.Module) -> _Candidate | None:
    """The first candidate under which `module` gives the same result on expert ranks, if any."""
    stacks = _stacks(module)
    count, widths = len(stacks[0]), dict.fromkeys(n for p in stacks for n in p.shape[:0:-1])
    alike = {name: p for name, p in module.named_parameters() if p.shape[:1] == (count,)}
    # A vector for each expert is split too, unless its length is only a coincidence.
    choices = dict.fromkeys(
        tuple(n for n, p in alike.items() if p.ndim > least) for least in (1, 2)
    )
    candidates = [
        _Candidate(convention, width, list(names))
        for names in choices
        for convention in conventions(count)
        for width in widths
    ]
    return _first_passing(module, candidates, is_wrapper=False)


def _wraps(wrapper: nn.Module, convention: Convention, width: int, weights: set[int]) -> bool:
    names = [name for name, parameter in wrapper.named_parameters() if id(parameter) in weights]
    is_callable = type(wrapper).forward is not nn.Module.forward
    candidates = [_Candidate(convention, width, names)]
    return is_callable and _first_passing(wrapper, candidates, is_wrapper=True) is not None


def is_wrapper_of_experts(
    wrapper: nn.Module, convention: Convention, width: int, inner: Any
) -> bool:
    """Whether `wrapper` can run where the experts are. `inner` tells which weights are theirs."""
    names = {name for name, parameter in wrapper.named_parameters() if inner(parameter)}
    with as_floats(wrapper, list(quantized_weights(wrapper))):
        weights = {id(parameter) for name, parameter in wrapper.named_parameters() if name in names}
        return _wraps(wrapper, convention, width, weights)


def find_experts(model: nn.Module) -> list[Experts]:
    """The same on all ranks, with no communication. It leaves `model` as it was."""
    real, quantized = dict(model.named_parameters()), list(quantized_weights(model))
    whole = {one.name for one in quantized if one.format is None}
    whole |= {name for name, parameter in real.items() if is_tied_by_memory(parameter)}
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    found, candidates, wrappers = list[Experts](), dict[object, Any](), dict[object, bool]()
    with as_floats(model, quantized):
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for module in filter(_stacks, model.modules()):
            if any(module in one.modules[-1].modules() for one in found[-1:]):
                continue
            if (build := build_of(module)) not in candidates:
                candidates[build] = _try_out(module)
            if candidates[build] is None:
                continue
            convention, width, own = candidates[build]
            weights, modules = [id(module.get_parameter(name)) for name in own], [module]
            if whole.intersection(names[weight] for weight in weights):
                continue
            while (parent := parents.get(modules[-1])) is not None:
                if (build := (build_of(parent), build)) not in wrappers:
                    wrappers[build] = _wraps(parent, convention, width, set(weights))
                if not wrappers[build]:
                    break
                modules.append(parent)
            held: list[Tensor] = [real[names[weight]] for weight in weights]
            found.append(Experts(modules, parent, convention, width, held))
    return found


@contextmanager
def requiring_experts(models: Sequence[nn.Module], pg: ProcessGroup) -> Iterator[None]:
    """Raises if `pg` has expert ranks, and none of `models` has anything for them.

    Nested contexts check nothing, since a job may have dense models too, such as a reward model.
    """
    models = [model for model in models if not isinstance(model, _PARAMETERS_ALONE)]
    if pg.mesh.ep > 1 and models and not _IS_CHECKED.get() and not any(map(find_experts, models)):
        raise ShardError(
            f"ep_degree is {pg.mesh.ep}, but {type(models[0]).__name__} has no experts to split. "
            "Those are 3-D weights with a matrix for each expert, in a module that is called with "
            "(tokens, chosen experts, routing weights), with (sorted rows, counts), or with "
            "equally many rows for each expert. Leave ep_degree out: zero_stage=3 shards any "
            "model, also one with experts in a ModuleList"
        )
    token = _IS_CHECKED.set(True)
    try:
        yield
    finally:
        _IS_CHECKED.reset(token)
