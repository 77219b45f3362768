"""Evaluates a model on a server that was launched for it."""

from nibbleflow.client.peers.process import PeerProcess
from nibbleflow.client.process import ServerProcess
from nibbleflow.evaluate import run
from nibbleflow.evaluate.evaluation import Evaluation, Precision
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.formats.quantization import NVFP4, Declaration

BLACKWELL = 10  # its compute capability


def served_weight_version(process: ServerProcess) -> str:
    """Return the content hash of the weights that the server has loaded."""
    if isinstance(process, PeerProcess):
        return process.weight_version
    return process.client.model_info()["weight_version"]


def evaluate_launched(
    process: ServerProcess, task: EvalTask, model: str, parallel: int | None = None
) -> Evaluation:
    """Run the task. If the server fails meanwhile, raise with the cause from its log."""
    served_name = process.served_name if isinstance(process, PeerProcess) else None
    with process.explaining_failure(), ModelServer(process.url, served_model=served_name) as server:
        evaluation = run.evaluate(server, task, model, parallel)
    if isinstance(process, PeerProcess):  # the launcher knows more of a peer than its routes tell
        evaluation.engine = process.description
        evaluation.weight_version = process.weight_version
        evaluation.tokenizer = process.tokenizer
        evaluation.precision = _peer_precision(process.quantization)
    return evaluation


def _peer_precision(quantization: Declaration | None) -> Precision | None:
    """Name a peer's precision. It rounds activations only on a card that computes in 4 bits."""
    import torch

    if not (quantization and NVFP4 in quantization.kinds and torch.cuda.is_available()):
        return None
    is_blackwell = torch.cuda.get_device_capability()[0] >= BLACKWELL
    return "W4A4" if is_blackwell and quantization.has_input_scales else "W4A16"
