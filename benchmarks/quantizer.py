"""Times the quantizer against ModelOpt, from folder to folder, and its packing against the memory limit."""

import contextlib
import io
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint

from benchmarks import synthetic
from benchmarks.loads import token_ids
from benchmarks.report import print_table
from benchmarks.timing import limit, microseconds
from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.tensors import read_chunks
from nibbleflow.kernels.fp4 import packing, packing_gpu
from nibbleflow.kernels.fp4.rounding import global_scale_for
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.options import STREAMING, Recipe
from nibbleflow.quantize.run import quantize

LAYERS = 8
SEQUENCES = 64
TOKENS = 512
MODELOPT_BATCH = 16
ROWS = 12_288
COLUMNS = 4096


def run() -> None:
    """Print the tables of the packing kernel's and the recipes' times."""
    header = ["Scales", "nibbleflow", "torch", "Limit"]
    print_table(f"Packing {ROWS} x {COLUMNS} bf16 weights, in µs", header, _packing_rows())
    with TemporaryDirectory() as scratch:
        title = f"Quantizing {LAYERS} layers on {SEQUENCES} x {TOKENS} tokens"
        print_table(title, ["Recipe", "Seconds"], _recipe_rows(Path(scratch)))


def _packing_rows() -> Iterator[tuple[object, ...]]:
    weights = [torch.randn(1, ROWS, COLUMNS, device="cuda").bfloat16() for _ in range(4)]
    global_scale = global_scale_for(weights[0].float().abs().amax()[None])
    memory_limit = limit(ROWS * COLUMNS * (2 + 9 / 16))
    for name, importance in (("max", None), ("searched", torch.rand(1, COLUMNS, device="cuda"))):
        kernel_calls = [partial(packing_gpu.pack, weight, global_scale, importance) for weight in weights]
        torch_calls = [partial(packing.pack, weight, global_scale, importance) for weight in weights]
        yield name, microseconds(kernel_calls), microseconds(torch_calls), memory_limit


def _recipe_rows(scratch: Path) -> Iterator[tuple[str, float]]:
    rng = random.Random(0)
    sequences = [token_ids(rng, TOKENS) for _ in range(SEQUENCES)]
    small = synthetic.write_checkpoint(scratch / "small", 0, 1, False, num_experts=8)
    source = synthetic.write_checkpoint(scratch / "source", 0, LAYERS, False)
    tools: dict[str, Callable[..., None]] = {recipe: partial(_run_nibbleflow, recipe) for recipe in STREAMING}
    for name, tool in (tools | {"ModelOpt": _run_modelopt}).items():
        # This run imports, compiles and caches the tokenizer.
        tool(small, scratch / f"small-{name}", sequences[:MODELOPT_BATCH])
        started = time.perf_counter()
        tool(source, scratch / name, sequences)
        yield name, time.perf_counter() - started
    _compare_weights(scratch / "max", scratch / "ModelOpt")


def _run_nibbleflow(recipe: str, source: Path, out: Path, sequences: list[list[int]]) -> None:
    """Quantize with verification and hashing, which ModelOpt's time does not include."""
    texts = [" ".join(f"w{token}" for token in sequence) for sequence in sequences]
    quantize(Snapshot(source.name, source), out, Recipe(recipe), Calibration("random", texts), "cuda")


def _run_modelopt(source: Path, out: Path, sequences: list[list[int]]) -> None:
    def calibrate(model: torch.nn.Module) -> None:
        for batch in torch.tensor(sequences, device="cuda").split(MODELOPT_BATCH):
            model(batch, use_cache=False, logits_to_keep=1)

    transformers.logging.disable_progress_bar()
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16", device_map="cuda")
        export_hf_checkpoint(mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, calibrate), export_dir=out)


def _compare_weights(nibbleflow_folder: Path, modelopt_folder: Path) -> None:
    """Print how many bytes of packed weights differ between the two outputs."""
    actual = open_weights(nibbleflow_folder)
    expected = open_weights(modelopt_folder)
    differing = 0
    total = 0
    for name in actual.tensors:
        if not name.endswith("_proj.weight"):
            continue
        for chunk, expected_chunk in zip(read_chunks(actual, name), read_chunks(expected, name), strict=True):
            differing += int((chunk != expected_chunk).sum())
            total += len(chunk)
    print(f"\nmax differs from ModelOpt in {differing:,} of {total:,} bytes of packed weights.")
    print("On a GPU, ModelOpt divides by multiplying with a reciprocal, so some ties fall the other way.")
