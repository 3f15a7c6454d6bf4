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
    """What the layers share: their group, and the ways to cut parameters and inputs."""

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
    """An `nn.Linear` whose weight is split q x q, and whose output by batch and features.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether it has a bias.
        pg: The grid. By default all ranks, at depth 1.
        factory: `device` and `dtype`.
    """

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
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.Linear` whose settings and values to copy.
            pg: The grid. By default all ranks, at depth 1.

        Returns:
            The new layer.
        """
        return cls._like(
            module, module.in_features, module.out_features, module.bias is not None, pg=pg
        )


class LayerNorm(_OnGrid, nn.LayerNorm):
    """An `nn.LayerNorm` over features that are split. Only each row's statistics travel.

    Args:
        normalized_shape: As for `nn.LayerNorm`.
        args: The further arguments of `nn.LayerNorm`.
        pg: The grid. By default all ranks, at depth 1.
        kwargs: Its keyword arguments.
    """

    def __init__(
        self, normalized_shape: Any, *args: Any, pg: ProcessGroup | None = None, **kwargs: Any
    ) -> None:
        super().__init__(normalized_shape, *args, **kwargs)
        self._use_grid(pg)
        for parameter in self.parameters():
            self._cut(parameter, {COL: parameter.ndim - 1})

    @classmethod
    def from_module(cls, module: nn.LayerNorm, pg: ProcessGroup | None = None) -> Self:
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.LayerNorm` whose settings and values to copy.
            pg: The grid. By default all ranks, at depth 1.

        Returns:
            The new layer.
        """
        options = (module.eps, module.elementwise_affine, module.bias is not None)
        return cls._like(module, module.normalized_shape, *options, pg=pg)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self._on_grid(input))


class Embedding(_OnGrid, nn.Embedding):
    """An `nn.Embedding` whose output is split by batch and features.

    Args:
        num_embeddings: The size of the vocabulary.
        embedding_dim: The size of each vector.
        args: The further arguments of `nn.Embedding`.
        pg: The grid. By default all ranks, at depth 1.
        kwargs: Its keyword arguments.
    """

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
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.Embedding` whose settings and values to copy.
            pg: The grid. By default all ranks, at depth 1.

        Returns:
            The new layer.
        """
        options = (module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq)
        sizes = module.num_embeddings, module.embedding_dim
        return cls._like(module, *sizes, *options, sparse=module.sparse, pg=pg)


class VocabParallelEmbedding(Embedding):
    """An `Embedding`, with the same arguments, whose vocabulary is split over the grid's columns.

    That suits a `VocabParallelClassifier` which shares its weight.
    """

    _dims = _BLOCKS


class PatchEmbedding(_OnGrid, nn.Conv2d):
    """Turns images into a class token and a sequence of patches, with positions added.

    It is an `nn.Conv2d` with two more parameters, `cls_token` and `pos_embed`.

    Args:
        img_size: The height and width of an image.
        patch_size: The height and width of a patch.
        in_chans: The number of an image's channels.
        embed_size: The size of each output vector.
        bias: Whether the convolution has a bias.
        pg: The grid. By default all ranks, at depth 1.
        factory: `device` and `dtype`.
    """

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
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.Conv2d` whose settings and values to copy.
            pg: The grid. By default all ranks, at depth 1.
            img_size: The height and width of an image.
            cls_token: The class token. By default zeros.
            pos_embed: The table of positions. By default zeros.

        Returns:
            The new layer.
        """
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
    """A linear layer whose logits stay split by batch and by class.

    Args:
        in_features: The size of each input.
        num_classes: The number of logits.
        weight: An embedding's weight, to share. By default the layer has its own.
        bias: Whether it has a bias.
        pg: The grid. By default that of `weight`, or else all ranks at depth 1.
        factory: `device` and `dtype`.
    """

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
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.Linear` whose settings and values to copy.
            pg: The grid. By default all ranks, at depth 1.
            weight: An embedding's weight, to share in place of a copy of `module`'s.

        Returns:
            The new layer.
        """
        with torch.random.fork_rng([]):
            layer = cls(
                module.in_features, module.out_features, weight, module.bias is not None, pg=pg
            )
        layer._take_from({"bias": module.bias, "weight": module.weight if weight is None else None})
        return layer.train(module.training)


class Classifier(VocabParallelClassifier):
    """A `VocabParallelClassifier`, with the same arguments, for few classes.

    Each rank gets all the logits of its part of the batch.
    """

    def forward(self, input: Tensor) -> Tensor:
        logits = F.linear(input, self.weight, self.bias)
        return redistribute(logits, layout_of(logits).without(COL), self.pg)


class CrossEntropyLoss(_OnGrid, nn.CrossEntropyLoss):
    """An `nn.CrossEntropyLoss` for logits that are split by batch.

    Every rank gets the same loss. The mean is over the valid targets of the whole batch.

    Args:
        args: The arguments of `nn.CrossEntropyLoss`.
        pg: The grid. By default all ranks, at depth 1.
        kwargs: Its keyword arguments.
    """

    def __init__(self, *args: Any, pg: ProcessGroup | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._use_grid(pg)

    @classmethod
    def from_module(cls, module: nn.CrossEntropyLoss, pg: ProcessGroup | None = None) -> Self:
        """Makes the layer from a plain one. Every rank must call it.

        Args:
            module: The `nn.CrossEntropyLoss` whose settings and class weights to copy.
            pg: The grid. By default all ranks, at depth 1.

        Returns:
            The new layer.
        """
        names = ("weight", "ignore_index", "reduction", "label_smoothing")
        return cls(pg=pg, **{name: getattr(module, name) for name in names})

    def _cut_logits(self, logits: Tensor) -> Tensor:
        return redistribute(logits, batch_splits(len(logits), self.pg.mesh), self.pg)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        is_plain = not layout_of(input) and input.ndim > 1
        return super().forward(self._cut_logits(input) if is_plain else input, target)


class VocabParallelCrossEntropyLoss(CrossEntropyLoss):
    """A `CrossEntropyLoss`, with the same arguments, for logits that are split by class too."""

    def _cut_logits(self, logits: Tensor) -> Tensor:
        return self._on_grid(logits, features=1)
