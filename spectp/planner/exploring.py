"""Traces as much of a model as can be run: all of it at once, then the parts that were left out."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from spectp.errors import ShardError
from spectp.planner.examples import guesses, self_describing
from spectp.planner.probing import probe
from spectp.planner.trace import Trace, Tracer, tracing

_MOST_PROBES = 200  # of unlike modules


class Exploration(NamedTuple):
    trace: Trace
    runs: list[tuple[nn.Module, Any]]  # modules and their inputs
    reached: set[str]  # by the run of the whole
    traced: set[str]  # by any run
    problem: str  # why the whole could not be run, if it could not


def build_of(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *((name, p.shape) for name, p in module.named_parameters())


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if p.ndim > 1 and p.is_floating_point()]


class _Explorer:
    """Runs a model under a tracer, and then each part whose matrices no run has reached."""

    def __init__(self, root: nn.Module, tracer: Tracer) -> None:
        self._tracer, self.runs = tracer, list[tuple[nn.Module, Any]]()
        self._names = {id(parameter): name for name, parameter in root.named_parameters()}
        self._found: dict[tuple[Any, ...], Any] = {}

    def run(self, module: nn.Module, inputs: object, is_part: bool = False) -> None:
        self._tracer.run(module, inputs, is_part)
        self.runs.append((module, inputs))

    def guess(self, model: nn.Module) -> str:
        problem = "it has no example inputs"
        for inputs in guesses(model):
            try:
                self.run(model, inputs)
                return ""
            except Exception as error:
                problem = f"it fails on the inputs that spectp guessed ({error!r:.200})"
        if _matrices(model) and (found := probe(self._tracer, model, is_part=False)) is not None:
            self.runs.append((model, found))
            return ""
        return problem

    def _reached(self, module: nn.Module) -> list[bool]:
        return [self._names[id(matrix)] in self._tracer.reached for matrix in _matrices(module)]

    def complete(self, module: nn.Module) -> None:
        for child in module.children():
            reached = self._reached(child)
            if reached.count(False) < 2:
                continue
            if not any(reached) and type(child).forward is not nn.Module.forward:
                self._run_part(child)
            self.complete(child)

    def _run_part(self, part: nn.Module) -> None:
        if (build := build_of(part)) not in self._found and len(self._found) < _MOST_PROBES:
            self._found[build] = inputs = probe(self._tracer, part, is_part=True)
            self.runs += [(part, inputs)] if inputs is not None else []
        elif self._found.get(build) is not None:
            with suppress(Exception):
                self.run(part, self._found[build], is_part=True)


def explore(root: nn.Module, example_inputs: object = None) -> Exploration:
    """Without example inputs, only a library's model is run: one that has a config."""
    model = self_describing(root)
    if example_inputs is None and model is None:
        return Exploration(Trace(), [], set(), set(), "it has no example inputs")
    with tracing(root) as tracer:
        explorer, problem = _Explorer(root, tracer), ""
        if model is not None and example_inputs is None:
            problem = explorer.guess(model)
        else:
            try:
                explorer.run(root, example_inputs)
            except ShardError:
                raise
            except Exception as error:
                raise ShardError(f"the model fails on example_inputs: {error!r}") from error
        reached = set(tracer.reached)
        explorer.complete(root)
    return Exploration(tracer.trace, explorer.runs, reached, tracer.reached, problem)
