"""Linear algebra and Fourier transforms, split along the dims that only batch them.

Those that raise on some values (svd, eig, cholesky) are left out: they would on one rank alone.
"""

from functools import partial
from typing import Any

import torch

from spectp.ops.patterns import all_but, pattern_rule
from spectp.tensor.arguments import OpLike
from spectp.tensor.rules import Rule, rule_for

aten = torch.ops.aten
_MATRIX = "... _ _"
# M is a batch of matrices, V one of vectors and S one of numbers.
_PATTERNS = {
    "M -> M": "linalg_matrix_exp",
    "M -> M, S": "linalg_cholesky_ex linalg_inv_ex",
    "M -> M, V": "geqrf",
    "M -> M, V, S": "linalg_lu_factor_ex linalg_ldl_factor_ex",
    "M -> S, M, V": "_linalg_det",
    "M -> S, S, M, V": "_linalg_slogdet",
    "M, V, M -> M": "ormqr linalg_lu_solve linalg_ldl_solve",
    "M, M -> M": "cholesky_solve linalg_solve_triangular _cdist_forward _euclidean_dist",
    "M, V -> M": "linalg_householder_product",
    "M -> M, M": "linalg_qr",
    "M, M -> M, M": "triangular_solve",
}


def _batched(pattern: Any, op: OpLike, *args: Any, **kwargs: Any) -> Rule | None:
    is_unusual = kwargs.get("check_errors") or any(type(one) is str and one == "r" for one in args)
    return None if is_unusual else pattern(op, *args, **kwargs)


for _terms, _names in _PATTERNS.items():
    _terms = _terms.replace("M", _MATRIX).replace("V", "... _").replace("S", "...")
    _ops = (getattr(aten, name).default for name in _names.split())
    rule_for(*_ops)(partial(_batched, pattern_rule(_terms)))


@rule_for(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def _fourier(op: OpLike, tensor: torch.Tensor, dims: list[int], *_: object) -> Rule:
    return Rule([all_but(dims, tensor.ndim)], [all_but(dims, tensor.ndim)], needs_data=True)
