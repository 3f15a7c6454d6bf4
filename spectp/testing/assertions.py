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
    """Asserts that this rank's shard of `actual` is its slice of the plain tensor `expected`.

    With `spec`, also that `actual` is laid out so: a tensor that was gathered would pass otherwise.
    `tolerances` go to `torch.testing.assert_close`.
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
