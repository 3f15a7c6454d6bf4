"""Rules, one file for each class of op. Importing them registers them."""

from spectp.ops import (  # noqa: F401
    attention,
    caches,
    convolution,
    cross_entropy,
    embedding,
    foreach,
    indexing,
    joining,
    linear,
    normalization,
    pointwise,
    products,
    random,
    reductions,
    views,
)
