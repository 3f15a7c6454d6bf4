"""Refuses a split model to wrappers, such as DDP and FSDP, that would parallelise it again.

None of them has a hook through which a model could refuse. But each reads or moves the parameters'
device, and a split parameter then inspects the stack to see who is calling.
"""

from spectp import call_stack
from spectp.errors import ShardError
from spectp.libraries import derives_from

_DDP = "DistributedDataParallel", "data ranks in init_module's pg=, or spectp.zero.data_parallel"
_FSDP = "FSDP", "init_module(model, zero_stage=3), or spectp.zero.ShardedModel"
_LIGHTNING = "a stock strategy of Lightning", "spectp.lightning.Strategy or FabricStrategy"
# By module and function: what it is, and what to use instead.
_INCOMPATIBLE = {
    ("transformers.trainer", "__init__"): (
        "a stock Trainer",
        "spectp.hf.Trainer, or for a subclass spectp.hf.parallel(TheClass)",
    ),
    ("accelerate.accelerator", "prepare_model"): ("the stock Accelerator", "spectp.hf.Accelerator"),
    ("torch.nn.parallel.distributed", "__init__"): _DDP,
    ("torch.distributed._composable.replicate", "replicate"): _DDP,
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "__init__"): _FSDP,
    ("torch.distributed.fsdp._fully_shard._fully_shard", "fully_shard"): _FSDP,
    ("lightning.pytorch.strategies.strategy", "setup"): _LIGHTNING,
    ("lightning.pytorch.strategies.ddp", "setup"): _LIGHTNING,
    ("lightning.fabric.fabric", "_move_model_to_device"): _LIGHTNING,
}


def refuse_incompatible_wrappers() -> None:
    for place, owner in call_stack.callers_among(_INCOMPATIBLE):
        strategy = getattr(owner, "__dict__", {}).get("_strategy", owner)  # Fabric holds ours here.
        if not derives_from(type(strategy), "spectp"):
            incompatible, ours = _INCOMPATIBLE[place]
            raise ShardError(f"{incompatible} cannot take a model that is split: use {ours}")
