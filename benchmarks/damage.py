"""The gate on a sound NVFP4 checkpoint and on damaged copies, with its KL beside the full one."""

import argparse
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from benchmarks.fidelity import Judge
from benchmarks.report import print_table
from nibbleflow.checkpoint.description import describe
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.client.launch import EngineProcess
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions, TaskOptions
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask, load_task
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate

Tensors = dict[str, torch.Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def double_scales(folder: Path) -> None:
    layer = f".layers.{describe(folder).architecture.layers // 2}."
    _edit(
        folder,
        lambda some: {n: t * 2 if layer in n and n.endswith("scale_2") else t for n, t in some.items()},
    )


def swap_layers(folder: Path) -> None:
    """Two neighbours in the middle, which is the gentlest swap."""
    middle = describe(folder).architecture.layers // 2

    def renamed(name: str) -> str:
        return re.sub(
            rf"(?<=layers\.)({middle}|{middle + 1})\b", lambda m: str(2 * middle + 1 - int(m[0])), name
        )

    _edit(folder, lambda some: {renamed(name): tensor for name, tensor in some.items()})


def change_tokenizer(folder: Path) -> None:
    """Two of its rarest tokens trade places, which no question would show."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    one, other = sorted(vocabulary, key=vocabulary.get)[-2:]
    vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


DAMAGE = (double_scales, swap_layers, change_tokenizer)


def damaged(sound: Path, out: Path, damage: Callable[[Path], None]) -> Path:
    """Without the manifest, which would give the damage away."""
    damage(shutil.copytree(sound, out, ignore=shutil.ignore_patterns("nibbleflow.json")))
    return out


def _edit(folder: Path, change: Callable[[Tensors], Tensors]) -> None:
    shards = list(folder.glob("*.safetensors"))
    tensors = change({name: tensor.clone() for shard in shards for name, tensor in load_file(shard).items()})
    for path in [*shards, *folder.glob("*.index.json")]:
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


def _rows(source: Path, sound: Path, task: EvalTask, scratch: Path) -> Iterator[tuple[object, ...]]:
    def examined(folder: Path, *flags: str) -> Evaluation:
        engine = EngineProcess(folder, flags=["--max-total-tokens=100000"] * (DEVICE == "cuda") + [*flags])
        with engine, ModelServer(engine.wait_until_ready().url) as server:
            return evaluate(server, task)

    def row(
        name: str, folder: Path | None, reference: Evaluation, candidate: Evaluation
    ) -> tuple[object, ...]:
        verdict = judge(candidate, {"the reference": reference}, GateOptions())
        tops = ", ".join(f"{found.kl.value:.4f}" for found in verdict.divergences.values())
        whole = ", ".join(f"{value:.4f}" for value in full.divergence(folder).values()) if folder else None
        failed = ", ".join(check.name for check in verdict.checks if check.outcome == "fail")
        return name, f"{reference.correct}, {candidate.correct}", tops, whole, verdict.outcome, failed

    encode = load_tokenizer(source).encode
    full = Judge(
        source, {kind: [encode(text).ids for text in some] for kind, some in task.texts.items()}, DEVICE
    )
    before = examined(source)
    after = examined(sound)
    yield row("Sound, against itself", None, after, examined(sound))
    yield row("Sound", sound, before, after)
    for damage in DAMAGE:
        folder = damaged(sound, scratch / damage.__name__, damage)
        yield row(damage.__name__, None if damage is change_tokenizer else folder, before, examined(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.damage", description=__doc__)
    parser.add_argument("source")
    parser.add_argument("checkpoint", help="its NVFP4 form")
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--shots")
    parser.add_argument("--protocol")
    for number in ("--num-shots", "--num-questions", "--max-new-tokens", "--fidelity-texts"):
        parser.add_argument(number, type=int)
    arguments = parser.parse_args()
    values = vars(arguments)
    folders = locate(values.pop("source")).path, locate(values.pop("checkpoint")).path
    with TemporaryDirectory() as work:
        header = [
            "Candidate",
            "Correct: reference, candidate",
            "The gate's KL",
            "Full KL",
            "Verdict",
            "Failed",
        ]
        rows = _rows(*folders, load_task(TaskOptions.from_values(values), HubOptions()), Path(work))
        print_table(f"The gate on the {DEVICE}", header, rows)
