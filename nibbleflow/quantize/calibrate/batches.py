"""Groups the calibration sequences into batches."""

from dataclasses import dataclass

import torch

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
MIN_FILL = 0.8  # of its batch's length that a sequence must have


@dataclass(frozen=True)
class Batch:
    """Sequences that are padded on the right, where causal attention keeps padding from every real token."""

    input_ids: torch.Tensor  # [sequences, length]
    real_tokens: torch.Tensor  # their indices among all sequences * length

    def real_rows(self, values: torch.Tensor) -> torch.Tensor:
        """Flatten [..., width] to [rows, width], without the padding if there is a row for each token."""
        rows = values.reshape(-1, values.shape[-1])
        return rows[self.real_tokens] if len(rows) == self.input_ids.numel() else rows.clone()

    def by_token(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        """Flatten [sequences, length, ...] to [real tokens, everything else], if that is its shape."""
        if hidden_states.shape[:2] != self.input_ids.shape:
            return None
        return self.real_rows(hidden_states.flatten(2))


def make_batches(sequences: list[list[int]], device: torch.device) -> list[Batch]:
    """Batch sequences of nearly equal length."""
    groups: list[list[list[int]]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        length = len(groups[-1][0]) if groups else 0
        if (
            groups
            and len(sequence) >= MIN_FILL * length
            and (len(groups[-1]) + 1) * length <= BATCH_TOKENS[device.type]
        ):
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return [_pad(group, device) for group in groups]


def _pad(sequences: list[list[int]], device: torch.device) -> Batch:
    length = len(sequences[0])
    padded = [sequence + sequence[-1:] * (length - len(sequence)) for sequence in sequences]
    real = [
        row * length + position for row, sequence in enumerate(sequences) for position in range(len(sequence))
    ]
    return Batch(torch.tensor(padded, device=device), torch.tensor(real, device=device))
