"""Ops to compare with their plain selves. Each takes x [4, 6, 5], and some a y and a w."""

import torch
import torch.nn.functional as F

SHAPES = {"x": (4, 6, 5), "y": (4, 6, 5), "w": (7, 5), "b": (5,)}
IDS = torch.tensor([[0, 6, 3], [3, 3, 1]])
TARGET = torch.tensor([[0, 5, 2, -100, 1]] * 2 + [[4, 4, 3, 0, -100]] * 2)
CLASS_WEIGHTS = torch.arange(1.0, 7.0, dtype=torch.float64)


def written(change):
    def case(x, y):
        x = x.clone()
        change(x, y)
        return x

    return case


def attention(x, y, **options):
    return F.scaled_dot_product_attention(x.unsqueeze(-1).expand(4, 6, 5, 2), *[y] * 2, **options)


CASES = {
    "add": lambda x, y: x + 2 * y,
    "broadcast": lambda x, b: x * b + b[:1],
    "where": lambda x, y: torch.where(x > 0, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y[0] > 0, 3),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.leaky_relu(x) + F.softplus(x) + F.elu(x),
    "cast": lambda x: x.float().double(),
    "like": lambda x: x + torch.ones_like(x) + x.new_full((4, 6, 1), 2),
    "permute": lambda x: x.permute(2, 0, 1).contiguous(),
    "flatten": lambda x: x.flatten(0, 1),
    "flatten all": lambda x: x.transpose(0, 2).reshape(-1),
    "unflatten": lambda x: x.unflatten(1, (2, -1)),
    "regroup": lambda x: x.reshape(3, 8, 5),
    "squeeze": lambda x: x[:, :1].squeeze(1).unsqueeze(0).squeeze(),
    "expand": lambda x: x[:1, None].expand(3, 2, 6, 5) * 2,
    "slice": lambda x: x[1:3, 2:, :-1],
    "stepped": lambda x: x[::2, 1::2, ::3],
    "empty slice": lambda x: x[:, 3:3].reshape(0, 5).sum(0) + x.sum(),
    "select": lambda x: x[2, :, -1],
    "split": lambda x: x.split([1, 5], 1)[1] * x.chunk(3, 1)[2][:, :1],
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], -1),
    "diagonal": lambda x: x.diagonal(0, 1, 2) + x.unfold(1, 2, 1).sum(),
    "cat": lambda x, y: torch.cat([x, y[:, :2], x.new_empty(0)], 1),
    "repeat": lambda x: x.repeat(2, 1, 3, 1).repeat_interleave(2, 1),
    "pad": lambda x: F.pad(x, (1, 2)),
    "along": lambda x: x.cumsum(1).flip(2).roll(1, 0).tril(),
    "sort": lambda x: x.sort(1).values + x.topk(2).values.sum(),
    "gather": lambda x, y: x.gather(1, y.argsort(1)[:1]),
    "scatter": lambda x, y: x.scatter_add(2, y.argsort(2), y),
    "index": lambda x: (
        x[:, IDS % 6] + x[IDS % 4, :, IDS % 5].sum() + x.index_select(2, IDS[1]).sum()
    ),
    "mask": lambda x, y: x[y[:, :, 0] > 0],
    "sum": lambda x: x.sum(1) + x.sum() + x.sum((0, 2), keepdim=True).sum(1),
    "mean": lambda x: x.mean(-1) + x.mean(),
    "extremes": lambda x: x.amax(1) + x.amin((0, 1)) + x.max() + x.max(1).values,
    "any": lambda x: x.sum(1) * (x > 1).any(1) * (x > -9).all(),
    "statistics": lambda x: x.var(1) + x.logsumexp(1) + x.std(),
    "norm": lambda x: x.norm() + x.norm(1, 1) + x.norm(torch.inf, 1) + x.norm(-1, 1) + x.norm(0),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "layer_norm": lambda x, b: F.layer_norm(x, (5,), b, b * 2) + F.layer_norm(x, (6, 5)),
    "rms_norm": lambda x, b: F.rms_norm(x, (5,), b),
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "addmm": lambda x, w, b: torch.addmm(b[:1], x[0], w.t(), beta=2, alpha=3),
    "matmul": lambda x, y: x @ y.mT,
    "baddbmm": lambda x, y, b: torch.baddbmm(b, x.mT, y),
    "vector": lambda w, b: w @ b + b @ b,
    "einsum": lambda x, y: torch.einsum("abc,dbc->ad", x, y),
    "embedding": lambda w: F.embedding(IDS, w, padding_idx=3) + F.embedding(IDS, w, -1),
    "embedding by frequency": lambda w: F.embedding(IDS, w, scale_grad_by_freq=True),
    "attention": lambda x, y: attention(x, y.view(4, 6, 5, 1).repeat(1, 1, 1, 2), is_causal=True),
    "masked attention": lambda x, y: attention(
        x, x[..., :2, None].expand(4, 6, 2, 2), attn_mask=y[..., None]
    ),
    "grouped attention": lambda x, y: attention(
        x, y[:, :3, :4].unflatten(2, (2, 2)), enable_gqa=True
    ),
    "convolution": lambda x, y, b: F.conv1d(x, y[..., :2], b[:4], padding=1),
    "grouped convolution": lambda x, y: F.conv1d(x, y[0, :, :4].reshape(6, 2, 2), groups=3),
    "pooling": lambda x: F.max_pool2d(x.unsqueeze(-1), (2, 1)),
    "cross_entropy": lambda x: F.cross_entropy(x, TARGET),
    "smoothed cross_entropy": lambda x: F.cross_entropy(
        x, TARGET, CLASS_WEIGHTS, label_smoothing=0.2
    ),
    "cross_entropy by sample": lambda x: F.cross_entropy(
        x, TARGET, reduction="none", label_smoothing=0.1
    ),
    "summed cross_entropy": lambda x: F.cross_entropy(
        x[..., 0], TARGET[:, 0], ignore_index=4, reduction="sum"
    ),
    "soft cross_entropy": lambda x, y: F.cross_entropy(x, y.softmax(1)),
    "dropout": lambda x: F.dropout(x.transpose(0, 1), 0.4) + torch.randn_like(x).transpose(0, 1),
    "no rule": lambda x: torch.linalg.svdvals(x) + torch.fft.rfft(x).abs().sum(),
    "write": written(lambda x, y: x.mul_(y).add_(1)),
    "write a row": written(lambda x, y: x[2].copy_(y[1])),
    "write a slice": written(lambda x, y: x[1:, ::2, 1:4].mul_(y[1:, :3, :3])),
    "write by index": written(lambda x, y: x.__setitem__((slice(None), IDS[1, 1:]), y[:, :2])),
    "write by mask": written(lambda x, y: x.__setitem__(y > 0, 2.0)),
    "write a diagonal": written(lambda x, y: x.diagonal(0, 1, 2).zero_()),
    "index_add": written(lambda x, y: x.index_add_(1, IDS[1], y[:, :3])),
    "in-place views": written(lambda x, y: x.transpose_(0, 1).unsqueeze_(0)),
}
