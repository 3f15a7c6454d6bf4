"""Tensor parallelism for unmodified PyTorch models."""

from spectp import checkpoint, hf, layers, lightning, testing, zero
from spectp import ops as _ops  # noqa: F401  (importing them registers the rules)
from spectp.checkpoint import full_state_dict
from spectp.comm.process_group import ProcessGroup
from spectp.comm.records import record_collectives
from spectp.deferred.context import ShardInitContext
from spectp.errors import RankError, ShardError
from spectp.launcher.pool import spawn
from spectp.launcher.remote import remote
from spectp.layers.check import check_module
from spectp.layers.modes import register_module
from spectp.ops.extension import register_op
from spectp.planner.make import make_plan
from spectp.planner.plan import Plan
from spectp.quantized.formats import QuantizedFormat
from spectp.runtime.init_module import init_module
from spectp.runtime.parallelize import ParallelConfig
from spectp.runtime.sampler import DataSampler
from spectp.runtime.stop_signals import StopSignals
from spectp.runtime.verify import VerificationError, verify
from spectp.spec import ComputePattern, ComputeSpec, ReplicaSpec, ShardSpec
from spectp.tensor.boundaries import full_tensor, local_tensor
from spectp.tensor.classes import SpecParameter, SpecTensor
from spectp.tensor.dtensor import from_dtensor, to_dtensor
from spectp.tensor.fallback import record_fallbacks
from spectp.tensor.meta import TensorSpec

__version__ = "0.2.0"
__all__ = [
    "ComputePattern", "ComputeSpec", "DataSampler", "ParallelConfig", "Plan", "ProcessGroup",
    "QuantizedFormat", "RankError", "ReplicaSpec", "ShardError", "ShardInitContext", "ShardSpec",
    "SpecParameter", "SpecTensor", "StopSignals", "TensorSpec", "VerificationError", "check_module",
    "checkpoint", "from_dtensor", "full_state_dict", "full_tensor", "hf", "init_module", "layers",
    "lightning", "local_tensor", "make_plan", "record_collectives", "record_fallbacks",
    "register_module", "register_op", "remote", "spawn", "testing", "to_dtensor", "verify", "zero",
]  # fmt: skip
