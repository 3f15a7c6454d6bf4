"""Parameters that are trained together with a model, but belong to no model that was set up.

A learned prompt is found in the autograd graph of the model's inputs, and anything else in the
optimizer's groups. Either may have been used already, so it is too late to give it the first rank's
value: it is adopted if the data ranks agree on it, and refused if not.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import RankError
from spectp.spec.mesh import DP
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import stored
from spectp.zero.drift import differing_copies
from spectp.zero.engine import Engine
from spectp.zero.new_parameters import check_same_parameters
from spectp.zero.param_state import ZeroSettings, is_sharded
from spectp.zero.storage import adopt_parameters


def is_independent(parameter: Tensor) -> bool:
    return isinstance(parameter, SpecParameter) and parameter._is_independent


def is_unmanaged(parameter: Tensor) -> bool:
    """Whether the engine should manage it and does not, or knows it in another form."""
    if nn.parameter.is_lazy(parameter) or is_independent(parameter):
        return False
    state = Engine.state_of(parameter)
    return state is None or state.has_changed_form(parameter)


def _refuse(parameters: Sequence[Tensor], flags: list[bool], cause: str, pg: ProcessGroup) -> None:
    shapes = [list(p.shape) for p, flag in zip(parameters, flags, strict=True) if flag]
    if found := next(filter(None, pg.everyone.exchange_json(cause, shapes[:1])), None):
        raise RankError(
            f"a parameter of shape {found[0]} is trained beside a model on data ranks, but "
            f"init_module has not seen it, and {cause}. Call init_module on a module that holds "
            "it, such as nn.ParameterList([parameter]), with the model's pg=. To train one for "
            "each data rank, pass zero_stage=None there"
        )


def _differing(tensors: Sequence[Tensor | None], pg: ProcessGroup) -> list[bool]:
    return differing_copies([None if t is None or is_sharded(t) else t for t in tensors], DP, pg)


def _adopt(parameters: Sequence[Tensor], pg: ProcessGroup, stage: int) -> None:
    for parameter in parameters:
        if type(parameter) is nn.Parameter:
            parameter.__class__ = SpecParameter
        if (state := Engine.state_of(parameter)) is not None:
            adopt_parameters({parameter: ""}, pg, state.settings)
    new = dict.fromkeys(filter(is_unmanaged, parameters), "")
    adopt_parameters(new, pg, ZeroSettings(stage))


def adopt_from_inputs(inputs: object, pg: ProcessGroup) -> None:
    """A collective, if the inputs of a forward pass were computed from unmanaged parameters."""
    tensors = [t for t in _torch.tree_leaves(inputs) if isinstance(t, Tensor) and t.requires_grad]
    leaves, nodes = tensors, list(dict.fromkeys(filter(None, (t.grad_fn for t in tensors))))
    seen = set(nodes)
    for node in nodes:
        leaves += [node.variable] if hasattr(node, "variable") else []
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    parameters: list[Tensor] = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
    if new := dict.fromkeys(filter(is_unmanaged, parameters), ""):
        check_same_parameters(new, pg.axis(DP))
        _refuse([*new], _differing([*new], pg), "its value differs between the data ranks", pg)
        _adopt([*new], pg, stage=0)


def adopt_at_step(parameters: Sequence[Tensor]) -> None:
    """A collective, if only some of an optimizer's parameters are managed."""
    if not (new := list(dict.fromkeys(filter(is_unmanaged, parameters)))):
        return
    states = list(filter(None, map(Engine.state_of, parameters)))
    pg = states[0].pg if states else group_of_tensors(new)
    if pg is None or not (states or pg.mesh.dp > 1):
        return
    axis, grads = pg.axis(DP), [parameter.grad for parameter in new]
    check_same_parameters(dict.fromkeys(new, ""), axis)
    used = axis.union("new parameters in use", [grad is not None for grad in grads])
    differs = [all(pair) for pair in zip(used, _differing(new, pg), strict=True)]
    _refuse(new, differs, "its value differs between the data ranks", pg)
    # Clipping would have taken the norm of this rank's own gradient for that of the mean.
    is_edited = any(state.is_edited() for state in states if not state.is_unreduced())
    is_edited |= any(_torch.version(stored(grad)) for grad in grads if grad is not None)
    is_edited = axis.union("edited gradients", [is_edited])[0]
    differs = [is_edited and flag for flag in _differing(grads, pg)]
    _refuse(new, differs, "gradients were changed in place before its own was averaged", pg)
    _adopt(new, pg, stage=min(1, max((state.settings.stage for state in states), default=0)))
