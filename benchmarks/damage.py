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
from nibbleflow.evaluate.fidelity import REPLIES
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
    """Double the global scales of the middle layer."""
    layer = f".layers.{len(describe(folder).architecture.layers) // 2}."

    def doubled(tensors: Tensors) -> Tensors:
        return {
            name: tensor * 2 if layer in name and name.endswith("scale_2") else tensor
            for name, tensor in tensors.items()
        }

    _rewrite_tensors(folder, doubled)


def swap_layers(folder: Path) -> None:
    """Swap two neighbouring layers in the middle, which is the gentlest swap."""
    num_layers = len(describe(folder).architecture.layers)
    middle = min(num_layers // 2, num_layers - 2)
    partner = {str(middle): str(middle + 1), str(middle + 1): str(middle)}

    def renamed(name: str) -> str:
        return re.sub(rf"(?<=layers\.)({middle}|{middle + 1})\b", lambda match: partner[match[0]], name)

    _rewrite_tensors(folder, lambda tensors: {renamed(name): tensor for name, tensor in tensors.items()})


def change_tokenizer(folder: Path) -> None:
    """Swap the ids of two of the rarest tokens, which no question would show."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    first, second = sorted(vocabulary, key=vocabulary.get)[-2:]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


DAMAGES = (double_scales, swap_layers, change_tokenizer)


def damaged_copy(sound: Path, out: Path, damage: Callable[[Path], None]) -> Path:
    """Copy a checkpoint to `out` and damage it. The manifest is left out, as it would give that away."""
    shutil.copytree(sound, out, ignore=shutil.ignore_patterns("nibbleflow.json"))
    damage(out)
    return out


def _rewrite_tensors(folder: Path, change: Callable[[Tensors], Tensors]) -> None:
    """Replace a checkpoint's shards with one file that holds the changed tensors."""
    shards = list(folder.glob("*.safetensors"))
    tensors = change({name: tensor.clone() for shard in shards for name, tensor in load_file(shard).items()})
    for path in [*shards, *folder.glob("*.index.json")]:
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


def _evaluate_checkpoint(folder: Path, task: EvalTask) -> Evaluation:
    flags = ["--max-total-tokens=100000"] if DEVICE == "cuda" else []
    engine = EngineProcess(folder, flags=flags)
    with engine, ModelServer(engine.wait_until_ready().url) as server:
        return evaluate(server, task)


def _rows(source: Path, sound: Path, task: EvalTask, scratch: Path) -> Iterator[tuple[object, ...]]:
    """Yield the table's row for the sound checkpoint, and for each kind of damage."""
    encode = load_tokenizer(source).encode
    token_ids = {kind: [encode(text).ids for text in texts] for kind, texts in task.texts.items()}
    full_kl_judge = Judge(source, token_ids, DEVICE)

    def row(
        name: str, folder: Path | None, reference: Evaluation, candidate: Evaluation
    ) -> tuple[object, ...]:
        """Judge a candidate. Its full KL is measured only if `folder` is given."""
        verdict = judge(candidate, {"the reference": reference}, GateOptions())
        gate_kl = ", ".join(f"{divergence.kl.value:.4f}" for divergence in verdict.divergences.values())
        full_kl = None
        if folder and task.has_labels:
            full_kl = ", ".join(f"{value:.4f}" for value in full_kl_judge.divergence(folder).values())
        failed = ", ".join(check.name for check in verdict.checks if check.outcome == "fail")
        scores = f"{reference.correct}, {candidate.correct}"
        if changes := verdict.replies:
            scores = (
                f"same top token {verdict.divergences[REPLIES].top1.value:.1%}, "
                f"length {changes.length.value:+.0f}%, "
                f"cut off {changes.cut_off.candidate:.1f}% ({changes.cut_off.reference:.1f}%), "
                f"repeating {changes.repeating.candidate:.1f}% ({changes.repeating.reference:.1f}%)"
            )
        return name, scores, gate_kl, full_kl, verdict.outcome, failed

    source_evaluation = _evaluate_checkpoint(source, task)
    task = task.reading_replies_of(source_evaluation)
    sound_evaluation = _evaluate_checkpoint(sound, task)
    if task.has_labels:
        yield row("Sound, against itself", None, sound_evaluation, _evaluate_checkpoint(sound, task))
    yield row("Sound", sound, source_evaluation, sound_evaluation)
    for damage in DAMAGES:
        folder = damaged_copy(sound, scratch / damage.__name__, damage)
        full_kl_folder = None if damage is change_tokenizer else folder
        yield row(damage.__name__, full_kl_folder, source_evaluation, _evaluate_checkpoint(folder, task))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.damage", description=__doc__)
    parser.add_argument("source")
    parser.add_argument("checkpoint", help="its NVFP4 form")
    parser.add_argument("--dataset", default="gsm8k")
    parser.add_argument("--shots")
    parser.add_argument("--protocol")
    for flag in ("--num-shots", "--num-questions", "--max-new-tokens", "--fidelity-texts"):
        parser.add_argument(flag, type=int)
    arguments = parser.parse_args()
    values = vars(arguments)
    source = locate(values.pop("source")).path
    checkpoint = locate(values.pop("checkpoint")).path
    with TemporaryDirectory() as scratch:
        header = [
            "Candidate",
            "Right answers, or replies",
            "The gate's KL",
            "Full KL",
            "Verdict",
            "Failed",
        ]
        task = load_task(TaskOptions.from_values(values), HubOptions())
        rows = _rows(source, checkpoint, task, Path(scratch))
        print_table(f"The gate on the {DEVICE}", header, rows)
