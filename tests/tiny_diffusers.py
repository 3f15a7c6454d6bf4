"""diffusers' models at a tiny size, for tests and for the sweep."""

import inspect

import diffusers
import torch

_SIZES = {
    4: "num_attention_heads num_heads n_heads",
    16: "attention_head_dim head_dim cross_attention_head_dim",
    2: "num_layers num_single_layers num_mmdit_layers num_single_dit_layers n_layers "
    "num_kv_heads num_key_value_heads",
    1: "num_refiner_layers layers_per_block",
    64: "cross_attention_dim caption_projection_dim hidden_size dim inner_dim time_embed_dim",
    48: "joint_attention_dim caption_channels text_dim text_embed_dim pooled_projection_dim "
    "cap_feat_dim",
    112: "ffn_dim",
    8: "norm_num_groups",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
OVERRIDES = {
    "SD3Transformer2DModel": {"sample_size": 16},
    "UNet2DConditionModel": {"attention_head_dim": 4, "sample_size": 16},
}


def class_names():
    names = (name for name in dir(diffusers) if "Transformer" in name or "UNet" in name)
    return sorted(name for name in names if name.endswith(("Model", "Transformer")))


def build(class_name, most=30_000_000, **overrides):
    kind = getattr(diffusers, class_name)
    defaults = {
        key: one.default for key, one in inspect.signature(kind.__init__).parameters.items()
    }
    arguments = {key: SIZES[key] for key in defaults if key in SIZES and defaults[key] is not None}
    for key, value in defaults.items():
        if key == "block_out_channels":
            arguments[key] = [32, 64, 64, 64, 64][: len(value)]
        elif (
            ("axes" in key or "rope_dim" in key)
            and "len" not in key
            and type(value) in (list, tuple)
        ):
            arguments[key] = {2: (8, 8), 3: (4, 6, 6), 4: (4, 4, 4, 4)}[len(value)]
    arguments |= OVERRIDES.get(class_name, {}) | overrides
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in kind(**arguments).parameters()) > most:
            raise ValueError(f"{class_name} does not get small")
    torch.manual_seed(0)
    model = kind(**arguments).eval()
    with torch.no_grad():  # zeros and ones would hide a misplaced vector
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape), alpha=0.02)
    return model
