"""Small hand-written models with experts, one for each way of calling them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


class Weights(nn.Module):
    def __init__(self, count, inner=12):
        super().__init__()
        self.count = count
        self.up = nn.Parameter(torch.randn(count, inner, WIDTH) / 3)
        self.shift = nn.Parameter(torch.randn(count, inner) / 3)
        self.down = nn.Parameter(torch.randn(count, inner, WIDTH) / 3)

    def expert(self, number, x):
        return F.linear(x, self.up[number], self.shift[number]).tanh() @ self.down[number]


class Looped(Weights):
    """It touches only the experts that have tokens."""

    def forward(self, x, chosen, scales):
        result = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            token, choice = torch.where(chosen == number)
            rows = self.expert(number, x[token]) * scales[token, choice, None]
            result = result.index_add(0, token, rows.to(x.dtype))
        return result


class Grouped(Weights):
    def forward(self, x, counts):
        ends = counts.cumsum(0).int()
        hidden = torch._grouped_mm(x.to(self.up.dtype), self.up.mT, ends)
        hidden = hidden + self.shift[torch.repeat_interleave(counts)]
        return torch._grouped_mm(hidden.tanh(), self.down, ends)


class Listed(Weights):
    def forward(self, x, counts):
        assert isinstance(counts, list)
        return torch.cat([self.expert(*pair) for pair in enumerate(x.split(counts))])


class Batched(Weights):
    def forward(self, x):
        return torch.baddbmm(self.shift[:, None], x, self.up.mT).tanh() @ self.down


class Flat(Batched):
    def forward(self, x):
        assert x.ndim == 2
        return super().forward(x.view(self.count, -1, WIDTH)).reshape(-1, WIDTH)


class Block(nn.Module):
    def __init__(self, kind, count, choices):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, count), kind(count)
        self.count, self.choices = count, min(choices, count)

    def forward(self, hidden):
        x, kind = hidden.flatten(0, 1), getattr(self.experts, "inner", self.experts)
        scales, chosen = self.router(x).softmax(-1).topk(self.choices)
        if isinstance(kind, Batched):
            rows = x.expand(self.count, -1, -1)
            rows = self.experts(rows.flatten(0, 1) if isinstance(kind, Flat) else rows)
            dense = x.new_zeros(len(x), self.count).scatter(1, chosen, scales.to(x.dtype))
            result = (rows.view(self.count, -1, WIDTH) * dense.t()[..., None]).sum(0)
        elif isinstance(kind, Grouped | Listed):
            order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(None, self.count)
            counts = counts.tolist() if isinstance(kind, Listed) else counts
            rows = self.experts(x[order // self.choices], counts)[order.argsort()]
            result = (rows.view(len(x), self.choices, WIDTH) * scales[..., None]).sum(1)
        else:
            result = self.experts(x, chosen, scales=scales)
        return hidden + result.view(hidden.shape)


class Model(nn.Module):
    def __init__(self, kind=Looped, count=5, choices=2, layers=2):
        super().__init__()
        self.first, self.checkpoints = nn.Linear(WIDTH, WIDTH), None
        self.blocks = nn.ModuleList(Block(kind, count, choices) for _ in range(layers))

    def forward(self, x, path=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if path is None else path:
            block, reentrant = self.blocks[index], self.checkpoints
            if reentrant is None:
                x = block(x)
            else:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
        return x


KINDS = Looped, Grouped, Listed, Batched, Flat


def tokens(data_rank, step=0, length=5):
    generator = torch.Generator().manual_seed(100 * step + data_rank)
    return torch.randn(2, length, WIDTH, generator=generator)
