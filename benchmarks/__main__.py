"""Runs the named sections, or all that this machine can."""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import synthetic
from benchmarks.shapes import DEFAULT_SHAPE, SHAPES
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate
from nibbleflow.settings import log_to_stderr

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SECTIONS = (
    "kernels",
    "serving",
    "reload",
    "push",
    "modes",
    "breakdown",
    "quantizer",
    "versus",
    "speculation",
)
ANY_DEVICE = ("versus", "speculation")
ANY_SHAPE = ("serving", "reload", "breakdown")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS if ON_GPU else ANY_DEVICE)
    parser.add_argument(
        "--checkpoints", type=Path, help="keeps the synthetic checkpoints A and B between runs"
    )
    parser.add_argument("--shape", choices=SHAPES, default=DEFAULT_SHAPE, help="of the synthetic checkpoints")
    parser.add_argument("--layers", type=int, help="of the synthetic checkpoints, if not all of the shape's")
    parser.add_argument("--deterministic", action="store_true", help="for the breakdown")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--shots")
    parser.add_argument("--num-questions", type=int, default=None if ON_GPU else 32)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=256 if ON_GPU else 8, help="transformers' batch")
    arguments = parser.parse_args()
    log_to_stderr()
    with TemporaryDirectory() as scratch:
        arguments.checkpoints = arguments.checkpoints or Path(scratch)
        if len(arguments.only) == 1:
            _run(arguments.only[0], arguments)
            return
        for section in arguments.only:  # a process each, so that each has the whole card
            flags = [*sys.argv[1:], f"--checkpoints={arguments.checkpoints}", "--only", section]
            subprocess.run([sys.executable, "-m", "benchmarks", *flags], check=True)


def _run(section: str, arguments: argparse.Namespace) -> None:
    is_default = arguments.shape == DEFAULT_SHAPE
    checkpoints = arguments.checkpoints if is_default else arguments.checkpoints / arguments.shape

    def checkpoint(seed: int) -> Path:
        folder = checkpoints / "AB"[seed]
        if not folder.exists():
            synthetic.write_checkpoint(folder, seed, arguments.layers, shape=arguments.shape)
        return folder

    if section not in ANY_DEVICE and not ON_GPU:
        raise SystemExit(f"The section {section} needs a GPU.")
    if not is_default and section not in ANY_SHAPE:
        raise SystemExit(f"--shape applies only to the sections {', '.join(ANY_SHAPE)}.")
    run = import_module(f"benchmarks.{section}").run
    if section in ("kernels", "quantizer"):
        run()
    elif section == "versus":
        options = TaskOptions(
            dataset=arguments.dataset,
            shots=arguments.shots,
            num_questions=arguments.num_questions,
            max_new_tokens=arguments.max_new_tokens,
            fidelity_texts=0,
        )
        task = load_task(options, HubOptions())
        run(locate(arguments.model).path, task, DEVICE, arguments.batch_size)
    elif section == "speculation":
        run(locate(arguments.model).path, DEVICE)
    elif section == "reload":
        run(checkpoint(0), checkpoint(1))
    elif section == "push":
        run(arguments.checkpoints, arguments.layers)
    elif section == "modes":
        if not (awq := arguments.checkpoints / "AWQ").exists():
            synthetic.write_checkpoint(awq, 0, arguments.layers, quantization_config=synthetic.AWQ)
        run(checkpoint(0), awq)
    elif section == "breakdown":
        run(checkpoint(0), arguments.deterministic)
    else:
        run(checkpoint(0))


main()
