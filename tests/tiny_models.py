"""Any transformers family at a tiny size, for tests and for the sweep."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 131
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input entity_vocab_size src_vocab_size "
    "encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim attention_hidden_size lru_width true_hidden_size intra_bottleneck_size "
    "input_embedding_size output_embedding_size d_latents entity_emb_size max_position_embeddings "
    "n_positions max_seq_len max_target_positions projection_dim out_hidden_size",
    32: "image_size",
    112: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size d_inner dim_ff feed_forward_size intermediate_size_mlp "
    "dense_intermediate_size mlp_dim",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim d_kv d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank "
    "global_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "mamba_d_state state_size mamba_chunk_size chunk_size index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads "
    "index_n_heads num_hidden_layers n_layer n_layers num_layers depth "
    "encoder_layers decoder_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups first_k_dense_replace",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


_LAYERS = "num_hidden_layers n_layer n_layers num_layers".split()
_LISTS = {"num_heads": 4, "depths": 1, "hidden_sizes": 64}
_UNSET = {
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 2,
    "prediction_length": 2,
    "head_dim": 16,
}


def _shrunk(config, dropout, kept=()):
    """The arguments for a tiny version of `config`."""
    values, arguments = config.to_dict(), {}
    for key, value in ((key, value) for key, value in values.items() if key not in kept):
        part = vars(config).get(key)
        if isinstance(part, transformers.PreTrainedConfig):
            arguments[key] = {"model_type": part.model_type} | _shrunk(part, dropout, kept)
        elif key in _LISTS and isinstance(value, list | tuple):
            arguments[key] = [_LISTS[key]] * len(value)
        elif value is None and key in _UNSET and (key == "head_dim" or kept):
            arguments[key] = _UNSET[key]
        elif key in SIZES and type(value) is int:
            arguments[key] = value if value == 0 else SIZES[key]
        elif key in _TOKEN_IDS:
            arguments[key] = _TOKEN_IDS[key]
        elif ("dropout" in key or "pdrop" in key) and type(value) in (int, float):
            arguments[key] = dropout or (0 if type(value) is int and kept else 0.0)
    if "kv_lora_rank" in values:  # latent attention has a key head for each query head
        arguments |= {"num_key_value_heads": 4}
        arguments.pop("head_dim", None)
    if "mamba_n_heads" in values:
        arguments |= {"mamba_n_heads": 8, "mamba_d_head": 16}
        arguments |= {"mamba_d_ssm": 128} if "mamba_d_ssm" in values else {}
    return arguments


def families():
    """The class name of each causal and masked language model, by (family, kind)."""
    kinds = {
        "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    return {(family, kind): name for kind, names in kinds.items() for family, name in names.items()}


def other_families():
    """One class of every other family, whatever its task."""
    found = {}
    for table in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL"):
        found = dict(getattr(modeling_auto, f"{table}_MAPPING_NAMES")) | found
    for table in sorted(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")):
        found = dict(getattr(modeling_auto, table)) | found if table.startswith("MODEL") else found
    known = {family for family, _ in families()}
    both = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    names = {family: name if isinstance(name, str) else name[0] for family, name in found.items()}
    return {(f, "other"): name for f, name in names.items() if f not in known or f in both}


def build(class_name, *, dropout=0.0, seed=0, most=20_000_000, kept=(), **overrides):
    model_class = getattr(transformers, class_name)
    config_class = model_class.config_class
    config = config_class(**_shrunk(config_class(), dropout, kept) | overrides)
    if most:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in model_class(config).parameters())
        if count > most:
            raise ValueError(f"{class_name} does not get smaller than {count} parameters")
    torch.manual_seed(seed)
    model = model_class(config).train()
    with torch.no_grad():  # zeros and ones would hide a misplaced vector
        for parameter in model.parameters():
            if parameter.ndim == 1 and parameter.is_floating_point():
                parameter.add_(torch.randn(parameter.shape), alpha=0.05)
    return model


def build_somehow(class_name):
    """Where sizes depend on each other, some have to stay as they are."""
    heads = ["head_dim", "num_attention_heads", "num_key_value_heads"]
    for kept in (
        [],
        _LAYERS,
        [*_LAYERS, *heads, *_LISTS, "max_position_embeddings"],
        [*SIZES, *_LISTS],
    ):
        with contextlib.suppress(Exception):
            return build(class_name, most=30_000_000, kept=kept)
    raise ValueError(f"{class_name} does not build at a small size")


def text_batch(size=3, length=9, seed=0):
    ids = torch.randint(
        3, VOCABULARY, (size, length), generator=torch.Generator().manual_seed(seed)
    )
    mask = torch.ones_like(ids)
    mask[-1, length - length // 4 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
