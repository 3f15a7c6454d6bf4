"""Layers and products for a 2.5D grid; also what each kind of module allows in each mode."""

from spectp.layers.grid import (
    Classifier,
    CrossEntropyLoss,
    Embedding,
    LayerNorm,
    Linear,
    PatchEmbedding,
    VocabParallelClassifier,
    VocabParallelCrossEntropyLoss,
    VocabParallelEmbedding,
)
from spectp.ops.summa import summa_ab, summa_abt, summa_atb

__all__ = [
    "Classifier",
    "CrossEntropyLoss",
    "Embedding",
    "LayerNorm",
    "Linear",
    "PatchEmbedding",
    "VocabParallelClassifier",
    "VocabParallelCrossEntropyLoss",
    "VocabParallelEmbedding",
    "summa_ab",
    "summa_abt",
    "summa_atb",
]
