"""The two recurrences of a gated delta net: a causal convolution, and the gated delta rule.

A run is one request's consecutive tokens in a step. It starts from the state in one slot, and leaves its
last state in another, or in the same.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nibbleflow.kernels.activation import deterministic_sigmoid, deterministic_silu

NO_STATE = 0  # the slot that reads as zeros, and is never written
RUN_FIELDS = 4  # first token, tokens, source slot and target slot
L2_EPSILON = 1e-6
CHUNK_TOKENS = 64


class LayerState(NamedTuple):
    """One layer's states, by slot."""

    conv: torch.Tensor  # [slots, conv_width - 1, channels]: the last inputs, oldest first
    recurrent: torch.Tensor  # [slots, heads, value_dim, key_dim], float32


class Runs(NamedTuple):
    """A step's runs. Those of decode rows come first, and have one token each."""

    table: torch.Tensor  # [runs, RUN_FIELDS]
    num_decodes: int  # in a CUDA graph all runs count as such, and the GPU's kernels take any length


class Decay(NamedTuple):
    """Each head's constants for how fast its state fades."""

    log_rate: torch.Tensor
    bias: torch.Tensor


def causal_conv(
    inputs: torch.Tensor,
    input_scale: torch.Tensor | None,
    weight: torch.Tensor,
    runs: Runs,
    state: LayerState,
) -> torch.Tensor:
    """Convolve each channel of `inputs` [tokens, channels] with `weight` [channels, width], and apply SiLU.

    The result is first multiplied by `input_scale`, the factor that a GEMM left.
    """
    out = torch.empty(inputs.shape)
    width = weight.shape[1]
    for tokens, sources, targets in _batches(runs):
        history = torch.cat([state.conv[sources], inputs[tokens]], dim=1)
        length = tokens.shape[1]
        total = history[:, :length] * weight[:, 0]
        for tap in range(1, width):
            total += history[:, tap : tap + length] * weight[:, tap]
        out[tokens] = total
        _write(state.conv, targets, history[:, length:])
    return deterministic_silu(out if input_scale is None else out * input_scale)


def gated_delta_rule(
    qkv: torch.Tensor,
    gates: torch.Tensor,
    decay: Decay,
    runs: Runs,
    state: LayerState,
    tokenwise: bool = False,
) -> torch.Tensor:
    """Run the rule on `qkv` [tokens, channels], and return [tokens, heads, value_dim].

    `gates` [tokens, 2 * heads] sets how much each token writes, and then how much it forgets. With
    `tokenwise`, no bit depends on the batch or on where a prompt is cut.
    """
    _, num_heads, value_dim, key_dim = state.recurrent.shape
    queries_and_keys = qkv[:, : -num_heads * value_dim].unflatten(1, (2, -1, key_dim))
    unit = queries_and_keys / queries_and_keys.square().sum(dim=3, keepdim=True).add_(L2_EPSILON).sqrt_()
    queries, keys = unit.repeat_interleave(num_heads // unit.shape[2], dim=2).unbind(1)
    queries = queries * key_dim**-0.5
    values = qkv[:, -num_heads * value_dim :].unflatten(1, (num_heads, value_dim))
    write_gates, forget_gates = gates.chunk(2, dim=1)
    strengths = deterministic_sigmoid(write_gates)
    log_decays = -decay.log_rate.exp() * _softplus(forget_gates + decay.bias)

    out = torch.empty(values.shape)
    for tokens, sources, targets in _batches(runs):
        matrices = state.recurrent[sources]
        for block in tokens.split(1 if tokenwise else CHUNK_TOKENS, dim=1):
            inputs = (each[block].transpose(1, 2) for each in (queries, keys, values, strengths, log_decays))
            advance = _advance_by_token if block.shape[1] == 1 else _advance_by_chunk
            out[block] = advance(matrices, *inputs).transpose(1, 2)
        _write(state.recurrent, targets, matrices)
    return out


def _advance_by_token(
    matrices: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    strengths: torch.Tensor,
    log_decays: torch.Tensor,
) -> torch.Tensor:
    """Update `matrices` [runs, heads, value_dim, key_dim] by inputs [runs, heads, 1, ...], without BLAS."""
    matrices *= log_decays.exp()[..., None]
    corrections = (values[:, :, 0] - (matrices * keys).sum(dim=3)) * strengths
    matrices += corrections[..., None] * keys
    return (matrices * queries).sum(dim=3)[:, :, None]


def _advance_by_chunk(
    matrices: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    strengths: torch.Tensor,
    log_decays: torch.Tensor,
) -> torch.Tensor:
    """Update `matrices` by several tokens. Their corrections solve one triangular system."""
    totals = log_decays.cumsum(dim=2)
    from_start = totals.exp()[..., None]
    between = (totals[..., None] - totals[..., None, :]).tril().exp().tril()  # from token j to a later i
    interference = (keys @ keys.mT) * between * strengths[..., None]
    residuals = (values - from_start * (keys @ matrices.mT)) * strengths[..., None]
    corrections = torch.linalg.solve_triangular(interference, residuals, upper=False, unitriangular=True)
    out = from_start * (queries @ matrices.mT) + ((queries @ keys.mT) * between) @ corrections
    matrices *= from_start[:, :, -1:]
    matrices += (corrections * between[:, :, -1, :, None]).mT @ keys
    return out


def _softplus(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(min=0) + values.abs().neg_().exp_().add_(1).log_()


def _batches(runs: Runs) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Yield the token indices [runs, length], sources and targets of the decode rows, then of each chunk."""
    table = runs.table.long()
    for batch in [table[: runs.num_decodes], *table[runs.num_decodes :, None]]:
        if len(batch):
            yield batch[:, :1] + torch.arange(int(batch[0, 1])), batch[:, 2], batch[:, 3]


def _write(states: torch.Tensor, slots: torch.Tensor, values: torch.Tensor) -> None:
    is_kept = slots != NO_STATE
    states[slots[is_kept]] = values[is_kept]
