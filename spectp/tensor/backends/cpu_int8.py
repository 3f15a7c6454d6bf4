"""The product with a matrix of int8 codes, in a form that Inductor makes a fast loop of.

Its own loads of int8 stall on every vector. So the codes are loaded as floats, four to a word, and
each is moved to the word's top byte, where it has its sign. The input is reordered to match.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.tensor.backends.cpu_kernels import FLOATS


def fits_int8_product(x: Tensor, codes: Tensor) -> bool:
    in_graph = _torch.is_traced(x) and x.is_cpu and x.dtype in FLOATS and not _torch.any_autocast()
    has_words = codes.is_contiguous() and codes.shape[1] % 4 == codes.storage_offset() % 4 == 0
    return in_graph and has_words and sys.byteorder == "little"


def int8_product(x: Tensor, codes: Tensor) -> Tensor:
    """`F.linear(x, codes)` in float32."""
    words, top = codes.view(torch.float32)[None].view(torch.int32)[0], -1 << 24
    planes = [p.float() for p in (words << 24, words << 16 & top, words << 8 & top, words & top)]
    inputs = (x.float() * 2.0**-24).unflatten(-1, (-1, 4)).mT.flatten(-2)
    if not _torch.statically_known_true(x.numel() == x.shape[-1]):
        return F.linear(inputs, torch.cat(planes, -1))
    inputs = inputs.as_strided(inputs.shape, inputs.stride())  # or each row would reorder it again
    a, b, c, d = map(torch.mul, planes, inputs.unsqueeze(-2).chunk(4, -1))
    return ((a + b) + (c + d)).sum(-1)
