"""The sizes of four published models, for checkpoints with random weights."""

from typing import Any, NamedTuple

DEFAULT_SHAPE = "Qwen3-30B-A3B"


class Shape(NamedTuple):
    """A model's configuration, and the modules that its NVFP4 checkpoint keeps in 16 bits."""

    config: dict[str, Any]
    excludes: tuple[str, ...]
    other_files: tuple[tuple[str, dict[str, Any]], ...] = ()  # that other engines need, with their JSON


IMAGE_SETTINGS = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
SHAPES = {
    DEFAULT_SHAPE: Shape(
        {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_hidden_layers": 48,
            "vocab_size": 151_936,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "rope_theta": 1e6,
        },
        ("*.mlp.gate",),
    ),
    # In its published wrapper, without which SGLang does not set up its cache of states. No tower is written.
    "Qwen3.5-35B-A3B": Shape(
        {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "vision_config": {"depth": 1, "out_hidden_size": 2048, "deepstack_visual_indexes": []},
            "text_config": {
                "model_type": "qwen3_5_moe_text",
                "num_hidden_layers": 40,
                "vocab_size": 248_320,
                "hidden_size": 2048,
                "full_attention_interval": 4,
                "num_attention_heads": 16,
                "num_key_value_heads": 2,
                "head_dim": 256,
                "linear_num_key_heads": 16,
                "linear_num_value_heads": 32,
                "linear_key_head_dim": 128,
                "linear_value_head_dim": 128,
                "linear_conv_kernel_dim": 4,
                "num_experts": 256,
                "num_experts_per_tok": 8,
                "moe_intermediate_size": 512,
                "shared_expert_intermediate_size": 512,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e7,
                    "partial_rotary_factor": 0.25,
                    "mrope_section": [11, 11, 10],
                    "mrope_interleaved": True,
                },
            },
        },
        # SGLang fuses a and b, and matches a pattern only with the fused name.
        (
            "*.mlp.gate",
            "*.shared_expert_gate",
            "*.in_proj_a",
            "*.in_proj_b",
            "*.in_proj_ba",
            "*.conv1d",
            "*visual*",
        ),
        (
            (
                "preprocessor_config.json",
                IMAGE_SETTINGS | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            ),
            (
                "video_preprocessor_config.json",
                IMAGE_SETTINGS | {"video_processor_type": "Qwen3VLVideoProcessor"},
            ),
        ),
    ),
    "DeepSeek-V2-Lite": Shape(
        {
            "architectures": ["DeepseekV2ForCausalLM"],
            "model_type": "deepseek_v2",
            "num_hidden_layers": 27,
            "vocab_size": 102_400,
            "hidden_size": 2048,
            "intermediate_size": 10_944,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 1,
            "moe_layer_freq": 1,
            "scoring_func": "softmax",
            "n_routed_experts": 64,
            "n_shared_experts": 2,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1408,
            "n_group": 1,
            "topk_group": 1,
            "topk_method": "greedy",
            "norm_topk_prob": False,
            "rope_theta": 1e4,
        },
        ("*.mlp.gate", "*.kv_b_proj"),
    ),
    "Gemma-4-26B-A4B": Shape(
        {
            "architectures": ["Gemma4ForCausalLM"],
            "model_type": "gemma4_text",
            "num_hidden_layers": 30,
            "vocab_size": 262_144,
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "hidden_size_per_layer_input": 0,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 256,
            "num_global_key_value_heads": 2,
            "global_head_dim": 512,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "final_logit_softcapping": 30.0,
            "tie_word_embeddings": True,
        },
        ("*.router.proj",),
    ),
}


def config_of(shape: str, layers: int | None = None) -> dict[str, Any]:
    """Return a shape's configuration in bf16, with all of its layers or with `layers`."""
    config = SHAPES[shape].config
    text_config = config.get("text_config", config)
    text_config = text_config | {
        "dtype": "bfloat16",
        "max_position_embeddings": 40_960,
        "num_hidden_layers": layers or text_config["num_hidden_layers"],
    }
    return (
        config | {"dtype": "bfloat16", "text_config": text_config} if "text_config" in config else text_config
    )
