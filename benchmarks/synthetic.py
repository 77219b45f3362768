"""A checkpoint of Qwen3-30B-A3B's shape with random weights, and a load shaped like 8-shot GSM8K."""

import json
import math
import random
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, models

from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.formats import W4A4, Nvfp4, declare
from nibbleflow.checkpoint.inventory import Need, needed_tensors
from nibbleflow.checkpoint.shards import ITEM_BYTES

CONFIG = {
    "model_type": "qwen3_moe",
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
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
}
SHARDS, PREFIX_TOKENS, REQUESTS = 4, 1486, 1209
NOISE_BYTES = 32 << 20


class Question(NamedTuple):
    prompt: list[int]
    new_tokens: int


def token_ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 49_000), k=count)


def questions(count: int) -> list[Question]:
    """Lengths are log-normal, with the means and spreads of GSM8K's questions (66) and answers (127)."""
    rng = random.Random(0)
    prefix = token_ids(rng, PREFIX_TOKENS)
    lengths = [(rng.lognormvariate(4.14, 0.33), rng.lognormvariate(4.76, 0.42)) for _ in range(count)]
    return [Question(prefix + token_ids(rng, round(asked)), min(round(said), 400)) for asked, said in lengths]


def write_checkpoint(folder: Path, seed: int, layers: int) -> Path:
    """Embeddings outweigh the layers' outputs, so tokens spread evenly over experts: the costliest case."""
    folder.mkdir(parents=True)
    inline, _ = declare(Nvfp4(W4A4, ("lm_head", "*.mlp.gate")), {"name": "modelopt"})
    config = CONFIG | {"num_hidden_layers": layers, "quantization_config": inline}
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.WordLevel({f"w{i}": i for i in range(151_936)}, "w0")).save(
        str(folder / "tokenizer.json")
    )
    needs, values = list(needed_tensors(describe(folder))), _Values(seed)
    share = math.ceil(len(needs) / SHARDS)
    for shard in range(SHARDS):
        # In the order that safetensors itself writes: by falling item size, then by name.
        held = sorted(
            needs[shard * share :][:share], key=lambda item: (-ITEM_BYTES[item[1].dtypes[0]], item[0])
        )
        _write_shard(folder / f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", held, values)
    return folder


def _write_shard(path: Path, held: list[tuple[str, Need]], values: "_Values") -> None:
    header, end = {}, 0
    for name, need in held:
        start, end = end, end + math.prod(need.shape) * ITEM_BYTES[need.dtypes[0]]
        header[name] = {"dtype": need.dtypes[0], "shape": need.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, need in held:
            file.write(values.of(name, need))


class _Values:
    """Packed tensors are windows on one pool of noise, so that writing 18 GB takes seconds."""

    def __init__(self, seed: int) -> None:
        self._rng, self._device = random.Random(seed), "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(seed)
        self._pools = {
            "U8": torch.randint(256, (NOISE_BYTES,), dtype=torch.uint8).numpy(),
            "F8_E4M3": torch.randint(112, 127, (NOISE_BYTES,), dtype=torch.uint8).numpy(),
        }
        self._scale = torch.tensor([5e-6]).numpy()

    def of(self, name: str, need: Need) -> memoryview:
        if (pool := self._pools.get(need.dtypes[0])) is not None:
            start = self._rng.randrange(NOISE_BYTES - math.prod(need.shape))
            return pool[start : start + math.prod(need.shape)].data
        if not need.shape:
            return self._scale.data
        tensor = torch.ones(need.shape) if "norm" in name else torch.randn(need.shape, device=self._device)
        tensor *= 1 if "norm" in name or "embed" in name else 0.03
        return tensor.bfloat16().cpu().view(torch.uint8).numpy().data
