"""Opens the checkpoint to quantize."""

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, open_pretrained
from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.checkpoint.verify import verify


def open_source(snapshot: Snapshot, check_values: bool = True) -> PretrainedCheckpoint:
    """Verify a source, and open it as transformers' model."""
    summarize_model(snapshot.path).require_source(snapshot.model)
    checkpoint = verify(snapshot.path, check_values)
    return checkpoint if isinstance(checkpoint, PretrainedCheckpoint) else open_pretrained(snapshot.path)
