"""Which dim of which parameter each kind of module splits in the `row` and `col` modes."""

from collections.abc import Mapping

from torch import nn

from spectp.errors import ShardError

# Parameter name -> the dim to split, or None to replicate. The first one is the module's weight.
ModeDims = Mapping[str, int | None]

_MODES: dict[type[nn.Module], dict[str, ModeDims]] = {}


def register_module(
    module_type: type[nn.Module], *, row: ModeDims | None = None, col: ModeDims | None = None
) -> None:
    """Tells the "row" and "col" modes, and `check_module`, how to split a type of module.

    Args:
        module_type: The class. Its subclasses are split in the same way.
        row: Maps each parameter's name to the dim that "row" splits, or to None to keep it whole.
            The weight comes first.
        col: The same for "col".

    Example:
        >>> register_module(Conv1D, row={"weight": 0, "bias": None}, col={"weight": 1, "bias": 0})
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise ShardError(f"register_module takes a subclass of nn.Module, not {module_type!r}")
    modes = {mode: dims for mode, dims in (("row", row), ("col", col)) if dims is not None}
    for dims in modes.values() or [None]:
        if (
            not dims
            or not isinstance(dims, Mapping)
            or not {*map(type, dims.values())} <= {int, type(None)}
        ):
            raise ShardError("give row= or col= a mapping like {'weight': 0, 'bias': None}")
    _MODES[module_type] = {mode: dict(dims) for mode, dims in modes.items()}


def modes_of(module: nn.Module) -> dict[str, dict[str, int | None]]:
    """The modes that `module` allows, for the parameters that it has, with dims from 0."""
    modes = next((_MODES[kind] for kind in type(module).__mro__ if kind in _MODES), {})
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))

    def dim_of(name: str, dim: int | None) -> int | None:
        if dim is not None and not -own[name].ndim <= dim < own[name].ndim:
            raise ShardError(
                f"{type(module).__name__} is registered to split dim {dim} of {name!r}, which has "
                f"shape {tuple(own[name].shape)}"
            )
        return None if dim is None else dim % own[name].ndim

    return {
        mode: {name: dim_of(name, dim) for name, dim in dims.items() if name in own}
        for mode, dims in modes.items()
        if next(iter(dims)) in own
    }


register_module(nn.Linear, row={"weight": -1, "bias": None}, col={"weight": 0, "bias": 0})
register_module(nn.Embedding, row={"weight": 0}, col={"weight": -1})
for _convolution in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
    register_module(_convolution, row={"weight": 1, "bias": None}, col={"weight": 0, "bias": 0})
