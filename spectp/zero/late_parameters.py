"""Gives parameters that are added or replaced after wrapping what the others got."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.quantized.finding import stored_tensors
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import placement, set_layout
from spectp.tensor.unshard import is_zero_sharded, outside_model
from spectp.zero.all_gather import Gatherer
from spectp.zero.gradients import Policy
from spectp.zero.new_parameters import agreed_new_parameters, has_new_parameters, mark_known
from spectp.zero.partition import share_of, splittable
from spectp.zero.placing import make_equal
from spectp.zero.reducer import reducer_for
from spectp.zero.root_hook import RootHook
from spectp.zero.steps import refuse_half_updated


def give_first_values(parameters: Iterable[Tensor], pg: ProcessGroup) -> None:
    for parameter in stored_tensors(parameters):
        make_equal(parameter, pg.replica)
        if not is_zero_sharded(parameter):
            make_equal(local_tensor(parameter), pg.axis(DP))


class _TakeIn(RootHook):
    def __init__(
        self, model: nn.Module | None, pg: ProcessGroup, policy: Policy, gatherer: Gatherer | None
    ) -> None:
        super().__init__(model)
        self._pg, self._policy, self._gatherer = pg, policy, gatherer

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model is not on the data axis, so its hook does nothing."""
        return _TakeIn, (None, None, None, None)

    def begin(self, inputs: Any, has_gradients: bool, *, is_compiled: bool) -> None:
        model, pg = self.model(), self._pg
        refuse_half_updated(model)
        # Up to stage 2, one rank may evaluate by itself.
        is_collective = (has_gradients or self._gatherer) and not _torch.in_backward()
        if model is None or not is_collective or not has_new_parameters(model, DP):
            return
        with torch.inference_mode(False), outside_model():
            self._take_in(model, pg, is_compiled)

    def _take_in(self, model: nn.Module, pg: ProcessGroup, is_compiled: bool) -> None:
        new = agreed_new_parameters(model, pg.axis(DP))
        give_first_values(new, pg)
        if self._gatherer is not None and not is_compiled:  # a graph's inputs must stay as they are
            adopt_all(model.modules())
            for parameter in splittable(new):
                if isinstance(parameter, SpecParameter) and (share := share_of(parameter, pg)):
                    set_layout(parameter, pg, share.layout, placement(parameter)[2])
            self._gatherer.serve([*filter(is_zero_sharded, splittable(model.parameters()))])
        is_split = self._gatherer is None or not is_compiled
        reducer_for(pg).manage(new, self._policy if is_split else Policy())
        mark_known(new, DP)


def keep_managing(
    model: nn.Module, pg: ProcessGroup, policy: Policy, gatherer: Gatherer | None = None
) -> None:
    """Has the gradients of `model`'s parameters averaged, and of any that it gets later."""
    reducer_for(pg).manage(model.parameters(), policy)
    mark_known(model.parameters(), DP)
    for module in model.modules():
        _torch.drop_hooks(module, lambda hook: isinstance(hook, _TakeIn))
    if pg.mesh.dp > 1 or gatherer is not None:
        _TakeIn(model, pg, policy, gatherer).install(model)
