"""Writes a checkpoint in a published model's shape, with random weights that measure only speed."""

import argparse
import json
import math
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.shapes import DEFAULT_SHAPE, SHAPES, config_of
from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.inventory import expected_tensors
from nibbleflow.checkpoint.tensors import as_bytes
from nibbleflow.files.writer import ShardWriter
from nibbleflow.formats.declaring import declare
from nibbleflow.formats.quantization import W4A4, Nvfp4, TensorSpec
from nibbleflow.quantize.background import BoundedExecutor

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
NOISE_BYTES = 32 << 20
BATCH = 128


def write_description(folder: Path, config: dict[str, Any]) -> None:
    """Write a configuration, and a tokenizer with a word for each id."""
    (folder / "config.json").write_text(json.dumps(config))
    vocab_size = config.get("text_config", config)["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(vocab_size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    # SGLang does not start without this file.
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def write_checkpoint(
    folder: Path,
    seed: int,
    layers: int | None,
    packed: bool = True,
    shape: str = DEFAULT_SHAPE,
    **changes: Any,
) -> Path:
    """Write a checkpoint with random weights, in NVFP4 if `packed`. `changes` override its configuration.

    Embeddings outweigh the layers' outputs, so tokens spread evenly over experts: the costliest case.
    """
    folder.mkdir(parents=True)
    config = config_of(shape, layers)
    if packed:
        quantization = Nvfp4(W4A4, ("lm_head", *SHAPES[shape].excludes))
        config["quantization_config"], _ = declare(quantization, {}, {"name": "modelopt"})
    write_description(folder, config | changes)
    for name, content in SHAPES[shape].other_files:
        (folder / name).write_text(json.dumps(content))
    specs = dict(expected_tensors(describe(folder)))
    random_tensors = _RandomTensors(seed)
    writer = ShardWriter(folder, {name: (spec.dtypes[0], spec.shape) for name, spec in specs.items()})
    names = list(specs)
    with BoundedExecutor() as executor:
        for start in range(0, len(names), BATCH):
            tensors = {
                name: random_tensors.generate(name, specs[name]) for name in names[start : start + BATCH]
            }
            executor.submit(partial(writer.write, tensors))
    return folder


class _RandomTensors:
    """Makes tensors' contents. Packed ones are windows on one pool of noise, so 18 GB take seconds."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(seed)
        self._pools = {
            "U8": torch.randint(256, (NOISE_BYTES,), dtype=torch.uint8).numpy(),
            "F8_E4M3": torch.randint(112, 127, (NOISE_BYTES,), dtype=torch.uint8).numpy(),
        }
        self._pools["I32"] = self._pools["U8"].view("<i4")
        self._scale = torch.tensor([5e-6]).numpy()

    def generate(self, name: str, spec: TensorSpec) -> NDArray[Any]:
        pool = self._pools.get(spec.dtypes[0])
        if pool is not None:
            start = self._rng.randrange(len(pool) - math.prod(spec.shape))
            return pool[start : start + math.prod(spec.shape)]
        if not spec.shape:
            return self._scale
        if len(spec.shape) == 1:
            return as_bytes(torch.ones(spec.shape, dtype=torch.bfloat16))
        tensor = torch.randn(spec.shape, device=self._device)
        if "embed" not in name:
            tensor *= 0.001 if name.endswith("scales") else 0.03
        return as_bytes(tensor.bfloat16().cpu())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.synthetic", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default=DEFAULT_SHAPE)
    parser.add_argument("--layers", type=int, help="if not all of the shape's")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_checkpoint(arguments.folder, arguments.seed, arguments.layers, shape=arguments.shape)
