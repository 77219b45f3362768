"""What each recipe loses and how long it takes. Run `python -m benchmarks.recipes --help`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.fidelity import Judge
from benchmarks.report import print_table
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.evaluate.datasets import load_problems
from nibbleflow.files.tables import read_text
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibration import load_calibration
from nibbleflow.quantize.options import STREAMING, Recipe
from nibbleflow.quantize.run import quantize
from nibbleflow.registry.locate import locate

PROBLEMS = 20
PASSAGES = 12
PASSAGE_CHARACTERS = 1200
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def judge_for(model: Path, dataset: str, prose: list[Path]) -> Judge:
    """Build a judge of KL divergence from `model`, on GSM8K problems and on passages of the prose files."""
    problems = load_problems(dataset, None, 0, HubOptions())[1][:PROBLEMS]
    texts = {"GSM8K": [f"Question: {p.question}\nAnswer: {p.solution}" for p in problems], "prose": []}
    for text in (" ".join(read_text(path).split()) for path in prose):
        count = PASSAGES // len(prose)
        starts = (len(text) * number // (count + 1) for number in range(1, count + 1))
        texts["prose"] += [text[start : start + PASSAGE_CHARACTERS].partition(" ")[2] for start in starts]
    encode = load_tokenizer(model).encode
    token_ids = {name: [encode(text).ids for text in group] for name, group in texts.items()}
    return Judge(model, token_ids, DEVICE)


def _rows(arguments: argparse.Namespace) -> Iterator[tuple[object, ...]]:
    source = locate(arguments.model)
    judge = judge_for(source.path, arguments.dataset, arguments.prose)
    for recipe in arguments.recipes:
        with TemporaryDirectory() as scratch:
            out = Path(scratch) / "out"
            started = time.perf_counter()
            quantize(source, out, Recipe(recipe), load_calibration(None), "auto")
            seconds = time.perf_counter() - started
            yield recipe, *(f"{value:.4f}" for value in judge.divergence(out).values()), seconds
    for folder in arguments.others:
        yield folder.name, *(f"{value:.4f}" for value in judge.divergence(folder).values()), None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument(
        "prose", nargs="+", type=Path, help="long text files, unrelated to the calibration text"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--recipes", nargs="*", default=["modelopt:NVFP4_DEFAULT_CFG", *STREAMING])
    parser.add_argument(
        "--others", nargs="*", type=Path, default=[], help="checkpoints that other tools made"
    )
    print_table(
        f"Recipes on the {DEVICE}",
        ["Recipe", "KL, GSM8K", "KL, prose", "Seconds"],
        _rows(parser.parse_args()),
    )
