"""Puts a framework's models and optimizers on the mesh, in place."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, expect
from spectp.runtime.init_module import init_module
from spectp.spec.mesh import DP, Mesh
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.placement import group_of_tensors
from spectp.zero.gradients import Policy
from spectp.zero.late_parameters import keep_managing
from spectp.zero.model import ShardedModel
from spectp.zero.optimizer import ShardedOptimizer, shard_in_place
from spectp.zero.placing import make_equal
from spectp.zero.reducer import reducer_for
from spectp.zero.wrapper import is_on_data_axis, join_group, unwrapped

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)


class Parallelizer:
    """The mesh is `pg`, else that of the degrees, else a split model's, else all tensor."""

    def __init__(
        self, pg: ProcessGroup | None, tp_degree: int | None, cp_degree: int, zero_stage: int
    ) -> None:
        expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
        if type(zero_stage) is not int or not 0 <= zero_stage <= 3:
            raise ShardError(f"zero_stage must be 0, 1, 2 or 3, not {zero_stage!r}")
        self._cp_degree = Mesh(1, cp=1 if cp_degree is None else cp_degree).cp
        if pg is not None and self._cp_degree not in (1, pg.mesh.cp):
            raise ShardError(f"cp_degree={cp_degree} contradicts {pg}: pass only one of them")
        if pg is not None and tp_degree not in (None, pg.mesh.tp):
            raise ShardError(f"tp_degree={tp_degree} contradicts {pg}: pass only one of them")
        self._pg, self._tp_degree, self.zero_stage = pg, tp_degree, zero_stage
        self._is_chosen = pg is not None or tp_degree is not None or self._cp_degree > 1

    @property
    def pg(self) -> ProcessGroup:
        """Made on first use, since a framework may start the ranks itself."""
        if self._pg is None:
            self._pg = ProcessGroup(self._tp_degree, cp_degree=self._cp_degree)
        return self._pg

    def follow(self, model: nn.Module) -> None:
        """Takes `model`'s mesh, if it has one and none has been chosen or relied on."""
        own = group_of_tensors(model.parameters())
        if own is not None and not self._is_chosen:
            self._pg, self._is_chosen = own, True
        if own is not None and not own.mesh.has_replicas_like(self.pg.mesh):
            raise ShardError(
                f"the model is split on {own}, but the trainer is on {self.pg}: give it the "
                "model's group as pg="
            )

    def commit(self) -> ProcessGroup:
        self._is_chosen = True
        return self.pg

    def parallelize(self, model: nn.Module, device: Any = None, *, trains: bool = True) -> None:
        """Whatever has been done to `model` already is left as it is."""
        model = unwrapped(model)
        self.follow(model)
        pg = self.commit()
        if group_of_tensors(model.parameters()) is None:
            init_module(model, pg=pg, example_inputs=getattr(model, "example_input_array", None))
        if device is not None:
            model.to(device)
        if is_on_data_axis(model):
            self.zero_stage = 3 if trains else self.zero_stage
        elif pg.mesh.dp > 1 and self.zero_stage == 3:
            ShardedModel(model, pg)
        elif pg.mesh.dp > 1 and trains and not reducer_for(pg).manages(model):
            join_group(model, pg, synchronize=True, split=False)
            keep_managing(model, pg, Policy(scatters=self.zero_stage == 2))

    def share_out(self, optimizer: OptimizerT) -> OptimizerT:
        """After its model has been spread. The object stays, so schedulers still reach it."""
        pg = self.commit()
        is_wanted = self.zero_stage in (1, 2) and pg.mesh.dp > 1
        if is_wanted and not isinstance(optimizer, ShardedOptimizer):
            shard_in_place(optimizer, pg)
        return optimizer

    def accumulating(self, model: nn.Module) -> AbstractContextManager[None]:
        """Stages 2 and 3 average every time, or gradients would stay whole in between."""
        is_paused = self.zero_stage < 2 and self.pg.mesh.dp > 1
        return reducer_for(self.pg).pausing(model.parameters()) if is_paused else nullcontext()

    def align_buffers(self, model: nn.Module) -> None:
        """Gives all data ranks the first one's, such as a batch norm's statistics."""
        for buffer in model.buffers():
            make_equal(local_tensor(buffer), self.pg.axis(DP))
