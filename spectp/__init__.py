"""Tensor parallelism for unmodified PyTorch models."""

from spectp import layers, ops, testing, zero  # noqa: F401  (importing ops registers the rules)
from spectp.comm.process_group import ProcessGroup
from spectp.comm.records import record_collectives
from spectp.errors import RankError, ShardError
from spectp.layers.check import check_module
from spectp.layers.modes import register_module
from spectp.ops.patterns import register_op
from spectp.plan.context import ShardInitContext
from spectp.plan.init_module import init_module
from spectp.plan.make import make_plan
from spectp.plan.plan import Plan
from spectp.spec import ComputePattern, ComputeSpec, ReplicaSpec, ShardSpec
from spectp.tensor.boundaries import full_tensor, local_tensor
from spectp.tensor.classes import SpecParameter, SpecTensor
from spectp.tensor.fallback import record_fallbacks
from spectp.tensor.meta import TensorSpec
from spectp.plan.verify import VerificationError, verify
from spectp.testing import spawn
from spectp.zero.sampler import DataSampler
