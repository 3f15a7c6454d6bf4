"""Sets a trainer's models up as its parallel arguments say."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn

from spectp import devices
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, expect
from spectp.runtime.init_module import default_group, init_module
from spectp.spec.mesh import DP
from spectp.tensor.placement import group_of_tensors
from spectp.zero.engine import Engine
from spectp.zero.experts.finding import requiring_experts
from spectp.zero.model_state import model_state
from spectp.zero.param_state import ZeroSettings
from spectp.zero.placing import make_equal
from spectp.zero.setup import set_up_data_axes, zero_settings
from spectp.zero.wrapper_module import unwrapped

_DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "fp32": torch.float32,
}


def _option(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class ParallelConfig:
    """The layout of a run, which `HfArgumentParser` and `TrlParser` fill from flags or a file.

    Every trainer adapter takes `**vars(config)`.

    Args:
        tp_degree: How many ranks split each weight. The ranks that are left over are data ranks.
        cp_degree: How many ranks split each sequence.
        ep_degree: How many data ranks share one set of experts.
        dp_replicate_degree: How many copies of the ZeRO state there are.
        zero_stage: As for `init_module`.
        compute_dtype: As for `init_module`, or its name, such as "bfloat16" or "bf16".
        offload: As for `init_module`.

    Raises:
        ShardError: A value is impossible. The message names its key.

    Example:
        >>> args, layout = trl.TrlParser((trl.SFTConfig, ParallelConfig)).parse_args_and_config()
        >>> trainer = spectp.hf.parallel(trl.SFTTrainer)(model, args, **vars(layout))
    """

    tp_degree: int | None = _option(None, "Ranks that split each layer.")
    cp_degree: int = _option(1, "Ranks that split each sequence.")
    ep_degree: int = _option(1, "Data ranks that share one set of experts.")
    dp_replicate_degree: int = _option(1, "Copies of the ZeRO state.")
    zero_stage: int = _option(0, "Shard optimizer state (1), gradients too (2), weights too (3).")
    # The parsers take the second type of a union for the flag's.
    compute_dtype: torch.dtype | str | None = field(
        default=None, metadata={"help": "Such as bf16."}
    )
    offload: bool = _option(False, "Keep master weights and optimizer state in host memory.")

    def __post_init__(self) -> None:
        if isinstance(name := self.compute_dtype, str):
            if (dtype := _DTYPES.get(name.lower().removeprefix("torch."))) is None:
                raise ShardError(f"compute_dtype must be one of {', '.join(_DTYPES)}, not {name!r}")
            object.__setattr__(self, "compute_dtype", dtype)
        self.zero_settings()
        for name, degree in self.degrees.items():
            if type(degree) is not int or degree < 1:
                raise ShardError(f"{name} must be a positive integer, not {degree!r}")

    def zero_settings(self) -> ZeroSettings:
        """The settings for the data ranks.

        :meta private:
        """
        dtype = cast(torch.dtype | None, self.compute_dtype)
        return zero_settings(self.zero_stage, dtype, self.offload)

    @property
    def degrees(self) -> dict[str, int]:
        """Those that were given, as arguments of ProcessGroup.

        :meta private:
        """
        given = {} if self.tp_degree is None else {"tp_degree": self.tp_degree}
        others = {key: vars(self)[key] for key in ("cp_degree", "ep_degree", "dp_replicate_degree")}
        return given | {name: n for name, n in others.items() if n is not None and n != 1}


class Parallelizer:
    """The mesh is `pg`, else a split model's, else that of the degrees, else the default."""

    def __init__(self, pg: ProcessGroup | None, config: ParallelConfig) -> None:
        expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
        self._pg, self.config, self._is_chosen = pg, config, pg is not None
        if pg is not None and (degree := self._contradiction(pg)):
            raise ShardError(f"{degree} contradicts {pg}: pass only one of them")

    def _contradiction(self, pg: ProcessGroup) -> str | None:
        for name, degree in self.config.degrees.items():
            if degree != getattr(pg.mesh, name.removesuffix("_degree")):
                return f"{name}={degree}"
        return None

    @property
    def pg(self) -> ProcessGroup:
        """Made on first use, since a framework may start the ranks itself."""
        if self._pg is None:
            degrees: dict[str, Any] = self.config.degrees
            self._pg = ProcessGroup(**degrees) if degrees else default_group(self.config.zero_stage)
        return self._pg

    def follow(self, model: nn.Module) -> None:
        """Takes `model`'s mesh, if it fits the degrees and no other has been relied on."""
        own = group_of_tensors(model.parameters())
        if own is not None and not self._is_chosen and self._contradiction(own) is None:
            self._pg, self._is_chosen = own, True
        if own is not None and not own.mesh.has_replicas_like(self.pg.mesh):
            raise ShardError(
                f"the model is split on {own}, but the trainer is on {self.pg}: give it the "
                "model's group as pg="
            )

    def commit(self) -> ProcessGroup:
        """The mesh, which a model can no longer change."""
        self._is_chosen = True
        return self.pg

    def parallelize(
        self,
        model: nn.Module,
        device: torch.device | None = None,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        """Keeps the split that `model` has, and any higher stage. Then moves it to `device`."""
        model = unwrapped(model)
        self.follow(model)
        pg, settings = self.commit(), self.config.zero_settings()
        is_first = pg.mesh.ep > 1 and not Engine.of(pg).coordinator.has_experts
        needs_engine = pg.mesh.size > pg.mesh.tp or settings.casts_or_offloads
        with requiring_experts([model] if is_first else [], pg):
            if group_of_tensors(model.parameters()) is None:
                inputs = getattr(model, "example_input_array", None)
                init_module(
                    model,
                    pg=pg,
                    example_inputs=inputs,
                    zero_stage=settings.stage,
                    compute_dtype=settings.compute_dtype,
                    offload=settings.offload,
                )
            elif needs_engine and not self._is_set_up(model):
                set_up_data_axes(model, pg, settings)
        if device is not None:
            if device.type == devices.kind():
                pg.connect_devices()
            model.to(device)
        if autocast_dtype and (state := model_state(model)) and state.all_gather:
            state.all_gather.table_dtype = autocast_dtype

    def _is_set_up(self, model: nn.Module) -> bool:
        state = model_state(model)
        if state is None or state.is_container or state.model() is not model:
            return False
        theirs, ours = ((pg.mesh.dp_replicate, pg.mesh.ep) for pg in (state.pg, self.pg))
        return state.settings.covers(self.config.zero_settings()) and theirs == ours

    def align_buffers(self, model: nn.Module) -> None:
        """Gives all data ranks the first one's buffers, such as a batch norm's statistics."""
        for buffer in model.buffers():
            make_equal(buffer, self.pg, self.pg.axis(DP))
