"""Leaves a model's repeated layers out, so that tracing 80 of them takes no longer than 3."""

from collections.abc import Mapping

from torch import nn

from spectp.planner.exploring import build_of


def sample_layers(module: nn.Module) -> dict[nn.Module, int]:
    """Each stack keeps its first and last layer, and between them one of each build.

    Returns how many more each of those stands for. Lists within layers, such as experts, stay.
    """
    if not isinstance(module, nn.ModuleList):
        return {k: v for child in module.children() for k, v in sample_layers(child).items()}
    kept: dict[object, nn.Module] = {}
    more: dict[nn.Module, int] = {}
    for layer in list(module)[1:-1]:
        sample = kept.setdefault(build_of(layer), layer)
        more[sample] = more.get(sample, -1) + 1
    if any(more.values()):
        layers = [module[0], *kept.values(), module[-1]]
        del module[:]
        module.extend(layers)
    return {layer: count for layer, count in more.items() if count}


def by_parameter(more: Mapping[nn.Module, int]) -> dict[int, int]:
    """The result of `sample_layers`, keyed by the ids of the layers' parameters."""
    return {id(p): count for layer, count in more.items() for p in layer.parameters()}
