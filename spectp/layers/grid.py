"""Layers for a 2.5D grid, for models that are written for one.

Each is its torch.nn counterpart with specs on its parameters; `spectp.ops` does the work.
They take plain or sharded inputs. Every rank must build them, and gets the first rank's values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from typing_extensions import Self

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.ops.compute_spec import grid_layout
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split, batch_splits
from spectp.spec.mesh import COL, ROW, TP
from spectp.spec.specs import ComputePattern, ComputeSpec
from spectp.tensor.boundaries import full_tensor, redistribute
from spectp.tensor.placement import placement, set_layout
from spectp.tensor.wrapper import layout_of

_BLOCKS = {ROW: 1, COL: 0}  # of a weight [out, in]


class _OnGrid(nn.Module):
    pg: ProcessGroup

    def _use_grid(self, pg: ProcessGroup | None) -> None:
        self.pg = pg or ProcessGroup(depth=1)
        if self.pg.mesh.depth is None:
            self.pg = self.pg.with_depth(1)

    def _cut(self, parameter: Tensor | None, dims: dict[str, int]) -> None:
        if parameter is None or placement(parameter)[1]:
            return
        mesh = self.pg.mesh
        self.pg.axis(TP).broadcast_(parameter.data)
        splits = (Split(a, d, Cut.even(parameter.shape[d], mesh.side)) for a, d in dims.items())
        pattern = ComputePattern.TP2D if mesh.depth == 1 else ComputePattern.TP2P5D
        set_layout(parameter, self.pg, Layout.of(splits), ComputeSpec(pattern))

    def _on_grid(self, x: Tensor, features: int = -1) -> Tensor:
        """`x`, cut along its batch and its features."""
        mesh, dim = self.pg.mesh, features % x.ndim
        cut = Cut.even(x.shape[dim], mesh.side)
        if dim == x.ndim - 1:
            return redistribute(x, grid_layout(x, cut, mesh), self.pg)
        return redistribute(
            x, batch_splits(len(x), mesh).plus(Split(COL, dim, cut)).effective, self.pg
        )

    @classmethod
    def _like(cls, module: nn.Module, *args: Any, **kwargs: Any) -> Self:
        """A layer with `module`'s values. The random state is left as it was."""
        with torch.random.fork_rng([]):
            layer = cls(*args, **kwargs)
        layer._take_from(dict(module.named_parameters()))
        return layer.train(module.training)

    def _take_from(self, values: dict[str, Tensor | None]) -> None:
        for name, parameter in self.named_parameters():
            value = values.get(name)
            if value is not None and value is not parameter:
                parameter.data = self.pg.axis(TP).broadcast_(full_tensor(value.detach()).clone())
                parameter.requires_grad_(value.requires_grad or not isinstance(value, nn.Parameter))


class Linear(_OnGrid, nn.Linear):
    """Its weight is cut q x q, and its output by batch and features."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        pg: ProcessGroup | None = None,
        **factory: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, **factory)
        self._use_grid(pg)
        self._cut(self.weight, _BLOCKS)
        self._cut(self.bias, {COL: 0})

    @classmethod
    def from_module(cls, module: nn.Linear, pg: ProcessGroup | None = None) -> Self:
        return cls._like(
            module, module.in_features, module.out_features, module.bias is not None, pg=pg
        )


class LayerNorm(_OnGrid, nn.LayerNorm):
    """Over features that are cut: only each row's statistics travel."""

    def __init__(
        self, normalized_shape: Any, *args: Any, pg: ProcessGroup | None = None, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, *args, **kwargs)
        self._use_grid(pg)
        for parameter in self.parameters():
            self._cut(parameter, {COL: parameter.ndim - 1})

    @classmethod
    def from_module(cls, module: nn.LayerNorm, pg: ProcessGroup | None = None) -> Self:
        options = (module.eps, module.elementwise_affine, module.bias is not None)
        return cls._like(module, module.normalized_shape, *options, pg=pg)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self._on_grid(input))


class Embedding(_OnGrid, nn.Embedding):
    """Its features are cut over the grid's columns, like its output's."""

    _dims = {ROW: 0, COL: 1}  # noqa: RUF012

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *args: Any,
        pg: ProcessGroup | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self._use_grid(pg)
        self._cut(self.weight, self._dims)

    @classmethod
    def from_module(cls, module: nn.Embedding, pg: ProcessGroup | None = None) -> Self:
        options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq)
        return cls._like(module, module.num_embeddings, module.embedding_dim, *options, pg=pg)


class VocabParallelEmbedding(Embedding):
    """Its vocabulary is cut over the grid's columns, like the logits of a classifier tied to it."""

    _dims = _BLOCKS


class PatchEmbedding(_OnGrid, nn.Conv2d):
    """Images [batch, channels, height, width] to a class token and patches, with positions."""

    def __init__(
        self,
        img_size: int | tuple[int, int],
        patch_size: int | tuple[int, int],
        in_chans: int,
        embed_size: int,
        bias: bool = True,
        *,
        pg: ProcessGroup | None = None,
        **factory: Any,
    ) -> None:
        super().__init__(in_chans, embed_size, patch_size, patch_size, bias=bias, **factory)
        self._use_grid(pg)
        self.img_size = (img_size, img_size) if isinstance(img_size, int) else tuple(img_size)
        rows, columns = (
            side // patch for side, patch in zip(self.img_size, self.kernel_size, strict=True)
        )
        self.cls_token = nn.Parameter(torch.zeros(1, 1, embed_size, **factory))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + rows * columns, embed_size, **factory))
        for parameter, dim in (
            (self.weight, 0),
            (self.bias, 0),
            (self.cls_token, 2),
            (self.pos_embed, 2),
        ):
            self._cut(parameter, {COL: dim})

    @classmethod
    def from_module(
        cls,
        module: nn.Conv2d,
        pg: ProcessGroup | None = None,
        *,
        img_size: int | tuple[int, int],
        cls_token: Tensor | None = None,
        pos_embed: Tensor | None = None,
    ) -> Self:
        options = (module.stride, module.padding, module.dilation, module.groups)
        if options != (module.kernel_size, (0, 0), (1, 1), 1):
            raise ShardError(
                "a patch convolution has a stride equal to its kernel, and nothing else"
            )
        sizes = (img_size, module.kernel_size, module.in_channels, module.out_channels)
        like = {"dtype": module.weight.dtype, "device": module.weight.device}
        layer = cls._like(module, *sizes, module.bias is not None, pg=pg, **like)
        for own, given in ((layer.cls_token, cls_token), (layer.pos_embed, pos_embed)):
            if given is not None and given.shape != own.shape:
                raise ShardError(
                    f"expected a token or positions of shape {tuple(own.shape)}, "
                    f"not {tuple(given.shape)}"
                )
        layer._take_from({"cls_token": cls_token, "pos_embed": pos_embed})
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.img_size:
            raise ShardError(
                f"expected a batch of {self.img_size} images, not shape {tuple(input.shape)}"
            )
        images = redistribute(input, batch_splits(len(input), self.pg.mesh), self.pg)
        patches = rearrange(super().forward(images), "batch features h w -> batch (h w) features")
        token = self.cls_token.expand(len(input), -1, -1).to(patches.dtype)
        return torch.cat([token, patches], 1) + self.pos_embed


class VocabParallelClassifier(_OnGrid, nn.Linear):
    """Logits, cut along batch and classes. `weight` may be an embedding's, which is then shared."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        weight: nn.Parameter | None = None,
        bias: bool = True,
        *,
        pg: ProcessGroup | None = None,
        **factory: Any,
    ) -> None:
        if weight is not None and weight.shape != (num_classes, in_features):
            raise ShardError(
                f"the weight must have shape {(num_classes, in_features)}, not "
                f"{tuple(weight.shape)}"
            )
        if weight is not None:
            factory = {"dtype": weight.dtype, "device": weight.device} | factory
        super().__init__(in_features, num_classes, bias, **factory)
        self._use_grid(pg or (None if weight is None else placement(weight)[0]))
        self.weight = self.weight if weight is None else weight
        self._cut(self.weight, _BLOCKS)
        self._cut(self.bias, {COL: 0})

    @classmethod
    def from_module(
        cls,
        module: nn.Linear,
        pg: ProcessGroup | None = None,
        *,
        weight: nn.Parameter | None = None,
    ) -> Self:
        with torch.random.fork_rng([]):
            layer = cls(
                module.in_features, module.out_features, weight, module.bias is not None, pg=pg
            )
        layer._take_from({"bias": module.bias, "weight": module.weight if weight is None else None})
        return layer


class Classifier(VocabParallelClassifier):
    """For few classes: each rank gets all the logits of its part of the batch."""

    def forward(self, input: Tensor) -> Tensor:
        logits = F.linear(input, self.weight, self.bias)
        return redistribute(logits, layout_of(logits).without(COL), self.pg)


class CrossEntropyLoss(_OnGrid, nn.CrossEntropyLoss):
    """The loss of the whole batch, the same on every rank, from logits that are cut by batch."""

    def __init__(self, *args: Any, pg: ProcessGroup | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use_grid(pg)

    @classmethod
    def from_module(cls, module: nn.CrossEntropyLoss, pg: ProcessGroup | None = None) -> Self:
        names = ("weight", "ignore_index", "reduction", "label_smoothing")
        return cls(pg=pg, **{name: getattr(module, name) for name in names})

    def _cut_logits(self, logits: Tensor) -> Tensor:
        return redistribute(logits, batch_splits(len(logits), self.pg.mesh), self.pg)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        is_plain = not layout_of(input) and input.ndim > 1
        return super().forward(self._cut_logits(input) if is_plain else input, target)


class VocabParallelCrossEntropyLoss(CrossEntropyLoss):
    """The same, from logits that are cut by class as well."""

    def _cut_logits(self, logits: Tensor) -> Tensor:
        return self._on_grid(logits, features=1)
