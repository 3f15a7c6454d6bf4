"""Attention for a single query in a compiled graph, as in decoding.

Spelled out elementwise, it fuses with the ops around it. Inductor then reads grouped keys and
values where they lie, and does not copy the whole cache for each head that shares them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Takes what `F.scaled_dot_product_attention` takes, with as many dims in each tensor."""
    is_one_row = (
        _torch.statically_known_true(query.shape[-2] == 1)
        and query.dtype == key.dtype == value.dtype
    )
    if not is_one_row or dropout_p or is_causal or _torch.any_autocast():
        given = query, key, value, attn_mask, dropout_p, is_causal
        return F.scaled_dot_product_attention(*given, **options)
    wide, scale = torch.promote_types(query.dtype, torch.float32), options.get("scale")
    if options.get("enable_gqa"):
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query.to(wide) * key.to(wide)).sum(-1).unsqueeze(-2)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -torch.inf) if is_flags else scores + attn_mask
    shares = _torch.safe_softmax(scores, -1)
    return (shares.mT * value.to(wide)).sum(-2, keepdim=True).to(query.dtype)
