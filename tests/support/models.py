"""Tiny random models written by transformers, and transformers as the reference for what they compute."""

import json
import re
import shutil
from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.quantize.recipes.coarse import round_coarsely
from tests.support.formats import encode_awq, pop_quantized

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
# Experts that transformers reads only as stacks: a pattern for one of them, and the names of the two stacks.
STACKED_EXPERTS = {
    r"(.*block_sparse_moe)\.experts\.(\d+)\.down_proj\.weight": (
        "input_linear.weight",
        "output_linear.weight",
    ),
    r"(.*layers\.\d+)\.experts\.(\d+)\.down_proj\.weight": ("experts.gate_up_proj", "experts.down_proj"),
}
VOCABULARY = 260
END = 256
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.06,
    "eos_token_id": END,
    "bos_token_id": None,
}
LATENT = {
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
}
GATED_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "final_logit_softcapping": 4.0,
    "pad_token_id": None,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 40},
    "gpt2": {"hidden_size": 256, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 128,
        "hidden_size": 256,
        "tie_word_embeddings": True,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.07,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
        "rms_norm_eps": 1e-3,
    },
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": None},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 70, "pad_token_id": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 64,
        "routed_scaling_factor": 1.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"q_lora_rank": 64},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | GATED_SHARED_EXPERT,
    "gemma3_text": GEMMA
    | {"query_pre_attn_scalar": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": GEMMA
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 96,
    },
    "granitemoehybrid": {
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 160,
        "position_embedding_type": "rope",
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.07,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
}


def write_model(folder, family="llama", seed=0, dtype=torch.bfloat16, shard_size="1GB", **config):
    """Write a tiny random model with a byte-level tokenizer. `config` overrides its configuration."""
    import transformers

    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    config = SHAPE | FAMILIES[family] | config
    if family == "gpt2":
        config["n_inner"] = config.pop("intermediate_size")
        del config["num_key_value_heads"], config["head_dim"]
    configuration = transformers.AutoConfig.for_model(family, **config)
    model = transformers.AutoModelForCausalLM.from_config(configuration)
    for name, tensor in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            tensor += 0.2 * torch.randn_like(tensor)
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:  # norms start as ones and biases as zeros, which would hide their misuse
            tensor.data += 0.3 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # as they start, states would fade within a token or two
            tensor.data -= 5
        if family == "gemma4_text" and name.endswith("q_norm.weight"):  # nothing else scales its scores
            tensor.data /= 8
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """One token for each byte, an end token and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def quantized_offline(source, out, **recipe):
    """Run `quantize --recipe max --weight-only` on a CPU."""
    from nibbleflow.quantize.calibration import Calibration
    from nibbleflow.quantize.options import Recipe
    from nibbleflow.quantize.run import quantize

    quantize(
        Snapshot("source", source), out, Recipe("max", weight_only=True, **recipe), Calibration("", []), "cpu"
    )
    return out


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return a function (family, seed, nvfp4) -> folder. Tests share the folder, so copy it to change it."""

    @cache
    def build(family="llama", seed=0, nvfp4=False):
        folder = tmp_path_factory.mktemp(family)
        if nvfp4:
            round_coarsely(Snapshot(family, build(family, seed, False)), folder)
            return folder
        return write_model(folder, family, seed)

    return lambda family="llama", seed=0, nvfp4=False: build(family, seed, nvfp4)


@pytest.fixture(scope="session")
def offline(tiny, tmp_path_factory):
    """Return a function (family, seed) -> the folder that online quantization of that model must equal."""
    return cache(lambda *model: quantized_offline(tiny(*model), tmp_path_factory.mktemp("offline") / "out"))


@pytest.fixture(scope="session")
def smollm():
    """Return SmolLM2's folder, or skip the test if it is not available."""
    from nibbleflow.errors import NibbleflowError
    from nibbleflow.options.common import HubOptions
    from nibbleflow.registry.locate import locate

    try:
        return locate(SMOLLM, hub=HubOptions(revision=SMOLLM_COMMIT)).path
    except NibbleflowError as error:
        pytest.skip(f"{SMOLLM} is not available: {error}")


def copy_of(folder, target):
    """Copy a model folder without its manifest, so that it can be edited."""
    return shutil.copytree(folder, target, ignore=shutil.ignore_patterns("nibbleflow.json"))


def all_tensors(folder):
    """Load the tensors of every shard."""
    return {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def split_across_shards(folder, target):
    """Copy a model with every q projection in shard 1, and k and v in shard 3."""
    split = copy_of(folder, target)
    tensors = all_tensors(folder)
    (split / "model.safetensors").unlink()
    shard_of = {n: 1 if "q_proj" in n else 3 if "self_attn" in n else 1 + len(n) % 3 for n in tensors}
    for shard in (1, 2, 3):
        shard_tensors = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        save_file(shard_tensors, split / f"model-{shard:05}-of-00003.safetensors")
    return split


@contextmanager
def editing_tensors(folder):
    """Yield a one-shard model's tensors, and save them afterwards."""
    tensors = all_tensors(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@contextmanager
def editing_json(path):
    """Yield a JSON file's content, and save it afterwards."""
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def as_awq(folder, target, group=64, unconverted=(), unannounced=()):
    """Copy a model in AWQ.

    Modules whose names hold one of `unconverted` or `unannounced` stay in 16 bits. The configuration lists
    only the former.
    """
    with editing_tensors(copy_of(folder, target)) as tensors:
        for name in [name for name in tensors if re.search(r"_proj(_with_mqa)?\.weight$", name)]:
            if not any(part in name for part in (*unconverted, *unannounced)):
                stored = encode_awq(tensors.pop(name), group)
                tensors |= {name.removesuffix("weight") + suffix: t for suffix, t in stored.items()}
    with editing_json(target / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group,
            "version": "GEMM",
        }
        config["quantization_config"] |= {
            "zero_point": True,
            "modules_to_not_convert": ["mlp.gate", *unconverted],
        }
    return target


def flip_byte(path, offset=-1000):
    """Flip the lowest bit of one byte of a file."""
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def reference_model(folder):
    """Load transformers' model in fp32, with any 4-bit weights dequantized first."""
    import tempfile

    import transformers

    tensors = all_tensors(folder)
    config = json.loads((folder / "config.json").read_text())
    for module, weight in pop_quantized(tensors):
        tensors[f"{module}.weight"] = (weight.T if config["model_type"] == "gpt2" else weight).contiguous()
    for pattern, stack_names in STACKED_EXPERTS.items():
        roots = Counter(match[1] for name in tensors if (match := re.fullmatch(pattern, name)))
        for root, num_experts in roots.items():
            for stack, parts in zip(stack_names, (("gate", "up"), ("down",)), strict=True):
                experts = [
                    torch.cat([tensors.pop(f"{root}.experts.{expert}.{part}_proj.weight") for part in parts])
                    for expert in range(num_experts)
                ]
                tensors[f"{root}.{stack}"] = torch.stack(experts)
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        save_file(
            {name: t.float() for name, t in tensors.items()}, f"{plain}/model.safetensors", {"format": "pt"}
        )
        with open(f"{plain}/config.json", "w") as file:  # noqa: PTH123
            json.dump(config, file)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            plain, dtype=torch.float32, output_loading_info=True
        )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval().requires_grad_(False)


def reference_logprobs(model, tokens):
    """Return log-probabilities [len(tokens), vocabulary], where row i is the distribution of token i + 1."""
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)
