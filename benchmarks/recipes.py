"""What each recipe loses and how long it takes. Run `python -m benchmarks.recipes --help`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.fidelity import Judge
from benchmarks.report import print_table
from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import STREAMING, Recipe
from nibbleflow.quantize.run import quantize
from nibbleflow.registry.locate import locate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def judge_for(model: Path, dataset: str, prose: str | None, num_texts: int) -> Judge:
    """Build a judge of KL divergence from `model`, on the gate's two kinds of text."""
    options = TaskOptions(dataset=dataset, num_shots=0, fidelity_texts=num_texts, other_text=prose)
    encode = load_tokenizer(model).encode
    texts = load_task(options, HubOptions()).texts
    return Judge(model, {kind: [encode(text).ids for text in group] for kind, group in texts.items()}, DEVICE)


def _figures(judge: Judge, folder: Path) -> list[str]:
    size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
    kls = list(judge.divergence(folder).values())
    if summarize_model(folder).has_input_scales:
        kls += judge.divergence(folder, w4a4=True).values()
    return [f"{size / 1e6:.0f}", *(f"{kl:.4f}" for kl in kls), *[""] * (4 - len(kls))]


def _rows(arguments: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    source = locate(arguments.model)
    judge = judge_for(source.path, arguments.dataset, arguments.prose, arguments.texts)
    recipes = {name: Recipe(name) for name in arguments.recipes}
    recipes |= {
        f"gptq, {share:.0%} in FP8": Recipe("gptq", fp8_share=share) for share in arguments.fp8_shares
    }
    for label, recipe in recipes.items():
        with TemporaryDirectory() as scratch:
            out = Path(scratch) / "out"
            started = time.perf_counter()
            quantize(source, out, recipe, load_calibration(None), "auto")
            seconds = time.perf_counter() - started
            yield label, *_figures(judge, out), seconds
    for folder in arguments.others:
        yield folder.name, *_figures(judge, folder), None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--prose", help="passages with blank lines between them; by default the gate's")
    parser.add_argument("--texts", type=int, default=48, help="the most texts of each kind")
    parser.add_argument("--recipes", nargs="*", default=["modelopt:NVFP4_DEFAULT_CFG", *STREAMING])
    parser.add_argument("--fp8-shares", nargs="*", type=float, default=[], help="for further runs of gptq")
    parser.add_argument(
        "--others", nargs="*", type=Path, default=[], help="checkpoints that other tools made"
    )
    columns = [f"{precision} {kind}" for precision in ("W4A16", "W4A4") for kind in ("questions", "prose")]
    print_table(f"KL on the {DEVICE}", ["Recipe", "MB", *columns, "Seconds"], _rows(parser.parse_args()))
