"""Which rows travel between which expert ranks in one call of a layer."""

import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.errors import RankError, ShardError
from spectp.spec.cut import Cut
from spectp.tensor.own_experts import own_range


def _share(numbers: Tensor, settings: int, axis: Axis) -> Tensor:
    """Every rank's `numbers`, stacked. Raises unless the layer has the same `settings` on all."""
    found = axis.stack(torch.cat([numbers.flatten().cpu(), torch.tensor([settings], device="cpu")]))
    if len(set(found[:, -1].tolist())) > 1:
        raise RankError(
            "a layer of experts is set up differently on the ranks that compute it together: an "
            "adapter is active or merged on only some. Switch adapters on all ranks alike"
        )
    return found[:, :-1].unflatten(1, numbers.shape)


class Route:
    """`counts` is on the CPU, and says how many rows each rank has for each expert."""

    def __init__(self, counts: Tensor, shares: Cut, axis: Axis) -> None:
        self.counts, self._axis = counts, axis
        self.own = own_range(shares, axis.rank)
        self._arriving = counts[:, self.own.start : self.own.stop]
        self._sent = [int(part.sum()) for part in counts[axis.rank].split(shares.sizes)]
        self._received = self._arriving.sum(1).tolist()

    @classmethod
    def agree(cls, experts: Tensor, shares: Cut, settings: int, axis: Axis) -> "Route":
        """A collective, given each of this rank's rows' expert. The host waits for the device."""
        slots = (experts + 1).clamp(0, shares.size + 1)  # the first and last count invalid numbers
        counts = slots.new_zeros(shares.size + 2).scatter_add_(0, slots, torch.ones_like(slots))
        found = _share(counts, settings, axis)
        if found[:, [0, -1]].any():
            raise ShardError(
                f"a token was routed to an expert that is not among the {shares.size}. Expert "
                "ranks drop no token, so leave ep_degree out for a model that does"
            )
        return cls(found[:, 1:-1].contiguous(), shares, axis)

    @classmethod
    def recall(cls, known: "Route | None", shares: Cut, settings: int, axis: Axis) -> "Route":
        """A collective that tells an earlier route to the ranks which no longer know it."""
        nothing = torch.zeros(axis.size, shares.size, dtype=torch.int64, device="cpu")
        found = _share(nothing if known is None else known.counts, settings, axis)
        return cls(found.amax(0), shares, axis)

    @property
    def rows_sent(self) -> int:
        return sum(self._sent)

    def experts_of_arrivals(self, device: torch.device) -> Tensor:
        own = torch.arange(self.own.start, self.own.stop, device="cpu").repeat(self._axis.size)
        return own.repeat_interleave(self._arriving.flatten()).to(device, non_blocking=True)

    def to_experts(self, rows: Tensor) -> Tensor:
        """`rows` are sorted by expert. They arrive sorted by sender, and then by expert."""
        return self._axis.exchange_rows(rows, self._sent, self._received, "to experts")

    def to_tokens(self, rows: Tensor) -> Tensor:
        """The inverse of `to_experts`."""
        return self._axis.exchange_rows(rows, self._received, self._sent, "from experts")
