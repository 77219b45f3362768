"""Triton kernels that sample, and that normalize log-probabilities, each in one pass over the logits."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels import sampling
from nibbleflow.kernels.integers import ceil_div, next_power_of_2

CHUNK_SIZE = 4096
HASH_MULTIPLIER_A = tl.constexpr(sampling.HASH_MULTIPLIER_A)
HASH_MULTIPLIER_B = tl.constexpr(sampling.HASH_MULTIPLIER_B)
FAILED = tl.constexpr(sampling.FAILED)
LOWEST_FLOAT = tl.constexpr(-3e38)


@triton.jit
def _hash(value: tl.tensor) -> tl.tensor:
    value = (value ^ (value >> 16)) * tl.full([], HASH_MULTIPLIER_A, tl.uint32)
    value = (value ^ (value >> 15)) * tl.full([], HASH_MULTIPLIER_B, tl.uint32)
    return value ^ (value >> 16)


@triton.jit
def _sample_chunks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Store the highest score in one chunk of a row, and its token. NaN counts as infinity."""
    row = tl.program_id(1).to(tl.int64)
    chunk = tl.program_id(0)
    token = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    score = tl.load(logits + row * VOCAB_SIZE + token, token < VOCAB_SIZE, -float("inf"))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        key_a = tl.load(keys + 2 * row).to(tl.uint32, bitcast=True)
        key_b = tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True)
        bits = _hash(_hash(token.to(tl.uint32) ^ key_a) + key_b)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The winners are the small values, where 1 - uniform would round away what matters.
        series = uniform * (1 + uniform * (0.5 + uniform / 3))
        score = score / temperature - tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
    score = tl.where(score == score, score, float("inf"))
    max_score = tl.max(score)
    offset = row * tl.num_programs(0) + chunk
    tl.store(scores + offset, max_score)
    tl.store(tokens + offset, tl.min(tl.where(score == max_score, token, VOCAB_SIZE)))


@triton.jit
def _sample_rows(
    scores: tl.tensor, tokens: tl.tensor, out: tl.tensor, NUM_CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr
) -> None:
    """Store the best token of a row's chunks, or FAILED if its score is not finite."""
    row = tl.program_id(0)
    chunk = tl.arange(0, BLOCK_CHUNKS)
    score = tl.load(scores + row * NUM_CHUNKS + chunk, chunk < NUM_CHUNKS, -float("inf"))
    token = tl.load(tokens + row * NUM_CHUNKS + chunk, chunk < NUM_CHUNKS, 0)
    max_score = tl.max(score)
    winner = tl.min(tl.where(score == max_score, token, 0x7FFFFFFF))
    tl.store(out + row, tl.where(tl.abs(max_score) < float("inf"), winner, FAILED))


def sample(logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, out: torch.Tensor) -> None:
    """Sample a token for each row of `logits` into `out`, as `sampling.sample` does."""
    num_rows, vocab_size = logits.shape
    num_chunks = ceil_div(vocab_size, CHUNK_SIZE)
    scores = logits.new_empty(num_rows, num_chunks)
    tokens = out.new_empty(num_rows, num_chunks)
    _sample_chunks[(num_chunks, num_rows)](
        logits, temperatures, keys, scores, tokens, VOCAB_SIZE=vocab_size, CHUNK_SIZE=CHUNK_SIZE
    )
    _sample_rows[(num_rows,)](
        scores, tokens, out, NUM_CHUNKS=num_chunks, BLOCK_CHUNKS=next_power_of_2(num_chunks), num_warps=1
    )


@triton.jit
def _normalize_chunks(
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    states: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Store the largest logit in one chunk of a row, and the sum of its weights beside that one's."""
    index = tl.program_id(1)
    token = tl.program_id(0) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    row = tl.load(rows + index).to(tl.int64)
    logit = tl.load(logits + row * VOCAB_SIZE + token, token < VOCAB_SIZE, -float("inf"))
    largest = tl.maximum(tl.max(logit), LOWEST_FLOAT)  # a whole chunk may be banned
    state = states + 2 * (index * tl.num_programs(0) + tl.program_id(0))
    tl.store(state, largest)
    tl.store(state + 1, tl.sum(tl.exp((logit - largest) / tl.load(temperatures + index))))


@triton.jit
def _normalize_rows(
    states: tl.tensor,
    temperatures: tl.tensor,
    out: tl.tensor,
    NUM_CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Merge the states of a row's chunks."""
    index = tl.program_id(0)
    chunk = tl.arange(0, BLOCK_CHUNKS)
    state = states + 2 * (index * NUM_CHUNKS + chunk)
    maxima = tl.load(state, chunk < NUM_CHUNKS, LOWEST_FLOAT)
    sums = tl.load(state + 1, chunk < NUM_CHUNKS, 0)
    largest = tl.max(maxima)
    tl.store(out + 2 * index, largest)
    tl.store(
        out + 2 * index + 1, tl.log(tl.sum(sums * tl.exp((maxima - largest) / tl.load(temperatures + index))))
    )


def log_normalizers(logits: torch.Tensor, rows: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    """Normalize as `sampling.log_normalizers` does, with bits that do not depend on the batch."""
    vocab_size = logits.shape[1]
    num_chunks = ceil_div(vocab_size, CHUNK_SIZE)
    states = logits.new_empty(len(rows), num_chunks, 2)
    out = logits.new_empty(len(rows), 2)
    _normalize_chunks[(num_chunks, len(rows))](
        logits, rows, temperatures, states, VOCAB_SIZE=vocab_size, CHUNK_SIZE=CHUNK_SIZE
    )
    _normalize_rows[(len(rows),)](
        states,
        temperatures,
        out,
        NUM_CHUNKS=num_chunks,
        BLOCK_CHUNKS=next_power_of_2(num_chunks),
        num_warps=1,
    )
    return out
