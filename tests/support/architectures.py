"""Tiny random models of many architectures, and an independent dequantization of what is made of them."""

import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.formats import decode_nvfp4
from tests.support.models import END, VOCABULARY, all_tensors, write_tokenizer

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.06,
    "eos_token_id": END,
    "bos_token_id": None,
    "pad_token_id": None,
}
HEADS = {"head_dim": 32}
WINDOW = HEADS | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GROUPED_MOE = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
}
MLA = {
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "num_key_value_heads": 4,
}
DELTA_NET = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
GEMMA_4 = WINDOW | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
}

# By model_type. An entry with a `vision_config` is a multimodal wrapper, whose other keys are its text
# model's.
ARCHITECTURES = {
    "deepseek_v3": MLA | GROUPED_MOE | {"first_k_dense_replace": 1},
    "qwen3_5_moe": DELTA_NET
    | QWEN_MOE
    | {"shared_expert_intermediate_size": 64, "vision_config": QWEN_VISION},
    "qwen3_next": DELTA_NET | QWEN_MOE | {"shared_expert_intermediate_size": 64},
    "gemma3": WINDOW | {"vision_config": SIGLIP},
    "gemma4_text": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_oss": WINDOW | MIXTRAL,
    "glm4_moe": HEADS | GROUPED_MOE | {"first_k_dense_replace": 1},
    "nemotron_h": HEADS
    | GROUPED_MOE
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*E-",
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 64,
    },
    "mixtral": MIXTRAL,
    "phi3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "granitemoehybrid": {
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "residual_multiplier": 0.3,
        "position_embedding_type": "rope",
    },
    "llama4_text": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 128},
    "qwen3_vl_moe": HEADS
    | QWEN_MOE
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [6, 5, 5]},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "llama": {"mlp_bias": True, "attention_bias": True},
}
# Drawn at random from transformers' list of causal language models.
DRAWN = {
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 2},
    "diffllama": {},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 64},
    "lfm3": HEADS | {"layer_types": ["conv", "full_attention"]},
    "xglm": {"ffn_dim": 128},
}


def write_architecture(folder, model_type, seed=0, dtype=torch.bfloat16, **changes):
    import transformers

    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    text = TEXT | (ARCHITECTURES | DRAWN).get(model_type, {}) | changes
    if vision := text.pop("vision_config", None):
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **text)
        )
    for name, tensor in model.named_parameters():
        # These start as ones or zeros, which would hide their misuse.
        if tensor.ndim == 1 or name.endswith("bias"):
            tensor.data += 0.2 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def load_plain(config_folder, tensors):
    """transformers' model in fp32, from 16-bit tensors that are named as it saves them."""
    import transformers

    config = json.loads((config_folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        save_file(
            {name: tensor.float().contiguous() for name, tensor in tensors.items()},
            f"{plain}/model.safetensors",
            {"format": "pt"},
        )
        Path(plain, "config.json").write_text(json.dumps(config))
        kind = getattr(transformers, config["architectures"][0])
        model, report = kind.from_pretrained(plain, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval().requires_grad_(False)


def dequantized_model(export, source, replaced=None):
    """transformers' model of an export, put back into the tensors that its 16-bit `source` has.

    `replaced` has plain tensors that take the place of the export's.
    """
    stored = all_tensors(export) | (replaced or {})

    def matrix(name):
        """[outputs, inputs], or [experts, inputs, outputs] for a stack."""
        scales = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        if stored[name].dtype == torch.float8_e4m3fn:
            return stored[name].float() * stored[f"{scales}weight_scale"]
        if stored[name].dtype != torch.uint8:
            return stored[name].float()
        parts = stored[name], stored[f"{scales}weight_scale"], stored[f"{scales}weight_scale_2"]
        if stored[name].ndim == 2:
            return decode_nvfp4(*parts)
        return torch.stack(
            [
                decode_nvfp4(codes.T, block_scales.T, parts[2]).T
                for codes, block_scales in zip(*parts[:2], strict=True)
            ]
        )

    tensors = {}
    for name, original in all_tensors(source).items():
        if name in stored:
            tensors[name] = matrix(name)
            continue
        root, stack = re.fullmatch(r"(.*)\.(experts\.\w+|\w+_linear\.weight)", name).groups()
        parts = (
            ["down"]
            if re.search("down|output", stack)
            else ["up"]
            if stack == "experts.up_proj"
            else ["gate", "up"]
        )
        tensors[name] = torch.stack(
            [
                torch.cat([matrix(f"{root}.experts.{expert}.{part}_proj.weight") for part in parts])
                for expert in range(len(original))
            ]
        )
    return load_plain(source, tensors)
