"""KL divergence of a quantized checkpoint from its source, both run by transformers in fp32."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from nibbleflow.checkpoint.pretrained.folder import open_pretrained
from nibbleflow.checkpoint.pretrained.loading import load_model
from nibbleflow.engine.reference.w4a4 import InputRounding


class Judge:
    """Measures the KL of checkpoints from one source, over the whole vocabulary."""

    def __init__(self, source: Path, texts: dict[str, Sequence[Sequence[int]]], device: str) -> None:
        """Run the source once on `texts`, which are sequences of token ids by kind of text."""
        self._texts = texts
        self._device = torch.device(device)
        self._source_logprobs = self._logprobs(source, w4a4=False)

    def divergence(self, checkpoint: Path, w4a4: bool = False) -> dict[str, float]:
        """Return the mean KL per token for each kind of text. `w4a4` rounds the activations too."""
        kl = {}
        for kind, logprobs in self._logprobs(checkpoint, w4a4).items():
            source_logprobs = self._source_logprobs[kind]
            kl[kind] = float((source_logprobs.exp() * (source_logprobs - logprobs)).sum(dim=1).mean())
        return kl

    def _logprobs(self, folder: Path, w4a4: bool) -> dict[str, torch.Tensor]:
        """Return [num_tokens, vocab_size] for each kind of text."""
        checkpoint = open_pretrained(folder)
        model = load_model(checkpoint, self._device, torch.float32)

        def forward(sequences: Sequence[Sequence[int]]) -> torch.Tensor:
            rows = [torch.tensor(token_ids, device=self._device) for token_ids in sequences]
            batches = [rows] if self._device.type == "cuda" else [[row] for row in rows]
            logits = []
            for batch in batches:  # padding follows every real token, so none of those sees it
                padded = model(
                    torch.nn.utils.rnn.pad_sequence(batch, batch_first=True), use_cache=False
                ).logits
                logits += [row_logits[: len(row)] for row, row_logits in zip(batch, padded, strict=True)]
            return torch.cat(logits).log_softmax(dim=1)

        with InputRounding(model, checkpoint) if w4a4 else nullcontext():
            return {kind: forward(sequences) for kind, sequences in self._texts.items()}
