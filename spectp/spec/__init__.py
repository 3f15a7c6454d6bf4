"""Specs and split arithmetic: pure data, no torch."""

from spectp.spec.specs import ComputePattern, ComputeSpec, ReplicaSpec, ShardSpec

__all__ = ["ComputePattern", "ComputeSpec", "ReplicaSpec", "ShardSpec"]
