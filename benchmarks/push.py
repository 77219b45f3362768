"""Times each way from a trainer's bf16 tensors on the GPU to an engine that serves them in NVFP4."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from benchmarks import synthetic
from benchmarks.report import print_table
from benchmarks.shapes import DEFAULT_SHAPE, config_of
from benchmarks.silence import CLIENTS, under_load
from nibbleflow import EngineClient
from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.client.launch import EngineProcess
from nibbleflow.files.shards import INDEX
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize

DISTINCT_LAYERS = 8  # the trainer repeats these, since all 48 do not fit beside the engine
REPEATS = 3
FLAGS = [
    "--quantization=nvfp4_online",
    "--staging=device",
    "--enable-memory-saver",
    "--mem-fraction-static=0.7",
]
Tensors = dict[str, torch.Tensor]


def run(folder: Path, layers: int | None) -> None:
    """Print the times. The 16-bit model is saved under `folder`, and must fit in the page cache."""
    with TemporaryDirectory(dir=folder) as saved, TemporaryDirectory() as scratch:
        source = Path(saved)
        packed = Path(scratch) / "packed"
        config = config_of(DEFAULT_SHAPE, layers)
        synthetic.write_description(source, config)
        stacked, one_by_one = _trainer_tensors(source)
        size = sum(tensor.nbytes for tensor in stacked.values())
        steps = {
            "Save with safetensors": partial(_save, one_by_one, source),
            "Quantize with `max`": partial(_quantize, source, packed),
        }
        rows = ((name, _seconds(step)) for name, step in steps.items())
        title = f"Through files, {config['num_hidden_layers']} layers, {size / 1e9:.1f} GB"
        print_table(title, ["Step", "Seconds"], rows)
        torch.cuda.empty_cache()
        free_without_engine, _ = torch.cuda.mem_get_info()
        with EngineProcess(source, "cuda", FLAGS) as process:
            engine = process.wait_until_ready()
            updates = {
                "Reload the packed folder": partial(engine.reload, packed),
                "Reload the bf16 folder": partial(engine.reload, source),
                "Push, with stacked experts": partial(engine.push, stacked),
                "Push, with each expert apart": partial(engine.push, one_by_one),
            }
            header = ["Update", "Idle, each try", f"Beside {CLIENTS} clients", "Longest silence, ms"]
            print_table("Updates, in seconds", header, _update_rows(engine, updates))
            print_table("Memory", ["Call", "Seconds", "GB held"], _memory_rows(engine, free_without_engine))


def _trainer_tensors(folder: Path) -> tuple[Tensors, Tensors]:
    """Make random weights, named as transformers' model names them and as a checkpoint does."""
    stacked = {}
    one_by_one = {}
    distinct: dict[str, torch.Tensor] = {}
    for parameter in describe(folder).architecture.parameters():
        layer, _, kind = parameter.name.rpartition(".")
        key = f"{int(layer) % DISTINCT_LAYERS}.{kind}" if layer else kind
        if key not in distinct:
            shape = [size for size in (parameter.experts or 1, parameter.rows, parameter.columns) if size]
            values = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
            distinct[key] = (
                values.fill_(1) if "norm" in kind else values.mul_(1 if kind == "embedding" else 0.02)
            )
        parts = {
            f"{part.format(expert)}.weight": distinct[key][expert, rows]
            for expert in range(parameter.experts or 1)
            for part, rows in parameter.part_rows()
        }
        one_by_one |= parts
        if parameter.experts:
            stacked[f"model.layers.{layer}.mlp.experts.{kind}_proj"] = distinct[key]
        else:
            stacked |= parts
    return stacked, one_by_one


def _save(tensors: Tensors, folder: Path) -> None:
    names = list(tensors)
    shards = [names[start : start + 1024] for start in range(0, len(names), 1024)]
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensors[name].cpu() for name in shard}, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def _quantize(source: Path, out: Path) -> None:
    quantize(Snapshot("source", source), out, Recipe("max", weight_only=True), Calibration("", []), "cuda")


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _update_rows(
    engine: EngineClient, updates: dict[str, Callable[[str], object]]
) -> Iterator[tuple[object, ...]]:
    checksums = set()
    for name, update in updates.items():
        engine.release_memory("weights")  # zeroes them, so that no checksum is left from the way before
        engine.resume_memory()
        idle = [_seconds(partial(update, f"{name} {attempt}")) for attempt in range(REPEATS)]
        with under_load(engine.url) as silence:
            loaded = _seconds(partial(update, name))
        yield name, ", ".join(f"{seconds:.2f}" for seconds in idle), loaded, 1e3 * silence.during
        checksums.add(engine.checksum())
    if len(checksums) > 1:
        raise RuntimeError("the ways in gave different weights")


def _memory_rows(engine: EngineClient, free_without_engine: int) -> Iterator[tuple[object, ...]]:
    def held() -> float:
        free, _ = torch.cuda.mem_get_info()
        return (free_without_engine - free) / 1e9

    yield "Serving", None, held()
    yield "Release", _seconds(engine.release_memory), held()
    yield "Resume", _seconds(engine.resume_memory), held()
