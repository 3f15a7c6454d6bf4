"""Compares sharded tensors with plain ones."""

from typing import Any

import torch

from spectp.spec.specs import DistSpec, ReplicaSpec
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.placement import placement
from spectp.tensor.redistribute import shard_of


def assert_shard_equal(
    actual: torch.Tensor, expected: torch.Tensor, spec: DistSpec | None = None, **tolerances: Any
) -> None:
    """Asserts that this rank's shard of a tensor is its slice of a plain one.

    Args:
        actual: The sharded tensor.
        expected: The plain tensor.
        spec: How `actual` should be split. Without it, a tensor that was gathered passes too.
        tolerances: These go to `torch.testing.assert_close`.

    Raises:
        AssertionError: The shapes, the specs or the values differ.
    """
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    pg, layout, _ = placement(actual)
    if spec is not None:
        wanted = spec.resolve(actual.shape, pg.mesh).effective if pg else None
        lone = isinstance(spec, ReplicaSpec) or set(spec.num_partitions) == {1}
        if not (wanted == layout.effective if pg else lone):
            raise AssertionError(f"the spec is {getattr(actual, 'dist_spec', 'plain')}, not {spec}")
    expected = expected.detach()
    piece = expected if pg is None else shard_of(expected, layout, pg)
    torch.testing.assert_close(local_tensor(actual).detach().to(actual.device), piece, **tolerances)
