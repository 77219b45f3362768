"""Temperature, noise, the arg max and the check for NaN in one pass over the logits."""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels import sampling

CHUNK = 4096
MIX_A = tl.constexpr(sampling.MIX_A)
MIX_B = tl.constexpr(sampling.MIX_B)
FAILED = tl.constexpr(sampling.FAILED)


@triton.jit
def _hash(value: tl.tensor) -> tl.tensor:
    value = (value ^ (value >> 16)) * tl.full([], MIX_A, tl.uint32)
    value = (value ^ (value >> 15)) * tl.full([], MIX_B, tl.uint32)
    return value ^ (value >> 16)


@triton.jit
def _best_of_chunk(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    chunk = tl.program_id(0)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    score = tl.load(logits + row * VOCABULARY + token, token < VOCABULARY, -float("inf"))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        first = tl.load(keys + 2 * row).to(tl.uint32, bitcast=True)
        second = tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True)
        bits = _hash(_hash(token.to(tl.uint32) ^ first) + second)
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # The winners are the small values, where 1 - uniform would round away what matters.
        series = uniform * (1 + uniform * (0.5 + uniform / 3))
        score = score / temperature - tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
    score = tl.where(score == score, score, float("inf"))
    best = tl.max(score)
    place = row * tl.num_programs(0) + chunk
    tl.store(scores + place, best)
    tl.store(tokens + place, tl.min(tl.where(score == best, token, VOCABULARY)))


@triton.jit
def _best_of_row(
    scores: tl.tensor, tokens: tl.tensor, out: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    lane = tl.arange(0, LANES)
    score = tl.load(scores + row * CHUNKS + lane, lane < CHUNKS, -float("inf"))
    token = tl.load(tokens + row * CHUNKS + lane, lane < CHUNKS, 0)
    best = tl.max(score)
    winner = tl.min(tl.where(score == best, token, 0x7FFFFFFF))
    tl.store(out + row, tl.where(tl.abs(best) < float("inf"), winner, FAILED))


def sample(logits: torch.Tensor, temperatures: torch.Tensor, keys: torch.Tensor, out: torch.Tensor) -> None:
    rows, vocabulary = logits.shape
    chunks = -(-vocabulary // CHUNK)
    scores = logits.new_empty(rows, chunks)
    tokens = out.new_empty(rows, chunks)
    _best_of_chunk[(chunks, rows)](logits, temperatures, keys, scores, tokens, vocabulary, CHUNK)
    _best_of_row[(rows,)](scores, tokens, out, chunks, 1 << (chunks - 1).bit_length(), num_warps=1)
