"""Triton kernels for a gated delta net. Prompts and decode rows share them, so a cut changes no bit.

They never touch the slot NO_STATE, whose memory may be released.
"""

import torch
import triton
import triton.language as tl

from nibbleflow.kernels import delta_net
from nibbleflow.kernels.delta_net import Decay, LayerState, Runs
from nibbleflow.kernels.integers import ceil_div, next_power_of_2
from nibbleflow.kernels.launch_gpu import pdl_launch_args, pdl_wait

RUN_FIELDS = tl.constexpr(delta_net.RUN_FIELDS)
NO_STATE = tl.constexpr(delta_net.NO_STATE)
L2_EPSILON = tl.constexpr(delta_net.L2_EPSILON)
CONV_CHANNELS = 256
CONV_PROMPT_TOKENS = 16
STATE_ROWS = 16  # of one head's matrix, which a program keeps in registers


@triton.jit
def _history(
    inputs: tl.tensor,
    old_state: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    num_remembered: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a run's inputs at `position`. Those before its start are in its state, if it has any."""
    new = tl.load(inputs + position * INPUT_STRIDE, mask & (position >= 0), 0)
    is_remembered = mask & (position < 0) & (position >= -num_remembered)
    old = tl.load(old_state + (position + WIDTH - 1) * CHANNELS, is_remembered, 0)
    return tl.where(position >= 0, new, old)


@triton.jit
def _causal_conv(
    inputs: tl.tensor,
    input_scale: tl.tensor,
    weight: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Convolve some channels of one run, and store its last inputs."""
    run = runs + tl.program_id(0) * RUN_FIELDS
    first_token = tl.load(run).to(tl.int64)
    length = tl.load(run + 1)
    source = tl.load(run + 2).to(tl.int64)
    target = tl.load(run + 3).to(tl.int64)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_channel = channel < CHANNELS
    inputs += first_token * INPUT_STRIDE + channel
    old_state = states + source * ((WIDTH - 1) * CHANNELS) + channel
    num_remembered = tl.where(source == NO_STATE, 0, WIDTH - 1)
    pdl_wait(USE_PDL)
    for start in range(0, length, BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        mask = is_channel & (token < length)
        total = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
        for tap in tl.static_range(WIDTH):
            position = token + (tap + 1 - WIDTH)
            value = _history(inputs, old_state, position, mask, num_remembered, INPUT_STRIDE, CHANNELS, WIDTH)
            factor = tl.load(weight + channel * WIDTH + tap, is_channel, 0).to(tl.float32)
            total = tl.fma(value.to(tl.float32), tl.broadcast_to(factor, total.shape), total)
        if input_scale is not None:
            total *= tl.load(input_scale)
        tl.store(out + (first_token + token) * CHANNELS + channel, total * tl.sigmoid(total), mask)
    age = tl.arange(0, BLOCK_WIDTH)[:, None]
    is_kept = is_channel & (age < tl.where(target == NO_STATE, 0, WIDTH - 1))
    last = _history(
        inputs, old_state, length + (age + 1 - WIDTH), is_kept, num_remembered, INPUT_STRIDE, CHANNELS, WIDTH
    )
    tl.debug_barrier()  # the target may be the source, which other threads have to read first
    tl.store(states + (target * (WIDTH - 1) + age) * CHANNELS + channel, last, is_kept)


def causal_conv(
    inputs: torch.Tensor,
    input_scale: torch.Tensor | None,
    weight: torch.Tensor,
    runs: Runs,
    state: LayerState,
) -> torch.Tensor:
    """Convolve and apply SiLU, as `delta_net.causal_conv` does."""
    channels, width = weight.shape
    out = inputs.new_empty(inputs.shape)
    decodes = runs.table[: runs.num_decodes]
    chunks = runs.table[runs.num_decodes :]
    for table, block_tokens, num_warps in ((decodes, 1, 1), (chunks, CONV_PROMPT_TOKENS, 4)):
        if len(table):
            _causal_conv[(len(table), ceil_div(channels, CONV_CHANNELS))](
                inputs,
                input_scale,
                weight,
                table,
                state.conv,
                out,
                INPUT_STRIDE=inputs.stride(0),
                CHANNELS=channels,
                WIDTH=width,
                BLOCK_WIDTH=next_power_of_2(width - 1),
                BLOCK_TOKENS=block_tokens,
                BLOCK_CHANNELS=CONV_CHANNELS,
                num_warps=num_warps,
                **pdl_launch_args(),
            )
    return out


@triton.jit
def _gated_delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    log_rates: tl.tensor,
    biases: tl.tensor,
    runs: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    NUM_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Take some rows of one head's matrix through one run, a token at a time."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + NUM_HEADS * VALUE_DIM
    # Prompts come last and take longest, so they start first.
    run = runs + (tl.num_programs(2) - 1 - tl.program_id(2)) * RUN_FIELDS
    first_token = tl.load(run).to(tl.int64)
    length = tl.load(run + 1)
    source = tl.load(run + 2).to(tl.int64)
    target = tl.load(run + 3).to(tl.int64)
    head = tl.program_id(1)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_KEY)[None, :]
    is_row = row < VALUE_DIM
    is_column = column < KEY_DIM
    within_slot = (head * VALUE_DIM + row) * KEY_DIM + column
    query_columns = head // (NUM_HEADS // KEY_HEADS) * KEY_DIM + column
    value_columns = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + row
    rate = tl.exp(tl.load(log_rates + head))
    bias = tl.load(biases + head)
    pdl_wait(USE_PDL)
    is_read = is_column & (row < tl.where(source == NO_STATE, 0, VALUE_DIM))
    matrix = tl.load(states + source * (NUM_HEADS * VALUE_DIM * KEY_DIM) + within_slot, is_read, 0)
    for index in range(length):
        token = first_token + index
        channels = qkv + token * CHANNELS
        query = tl.load(channels + query_columns, is_column, 0).to(tl.float32)
        key = tl.load(channels + KEY_HEADS * KEY_DIM + query_columns, is_column, 0).to(tl.float32)
        value = tl.load(channels + value_columns, is_row, 0).to(tl.float32)
        strength = tl.sigmoid(tl.load(gates + token * 2 * NUM_HEADS + head).to(tl.float32))
        forget = tl.load(gates + (token * 2 + 1) * NUM_HEADS + head).to(tl.float32) + bias
        softplus = tl.maximum(forget, 0.0) + tl.log(1 + tl.exp(-tl.abs(forget)))
        query *= tl.rsqrt((tl.sum(query * query, axis=1, keep_dims=True) + L2_EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, axis=1, keep_dims=True) + L2_EPSILON)
        matrix *= tl.exp(-rate * softplus)
        matrix += (value - tl.sum(matrix * key, axis=1, keep_dims=True)) * strength * key
        result = tl.sum(matrix * query, axis=1, keep_dims=True)
        tl.store(out + (token * NUM_HEADS + head) * VALUE_DIM + row, result, is_row)
    is_written = is_column & (row < tl.where(target == NO_STATE, 0, VALUE_DIM))
    tl.store(states + target * (NUM_HEADS * VALUE_DIM * KEY_DIM) + within_slot, matrix, is_written)


def gated_delta_rule(
    qkv: torch.Tensor, gates: torch.Tensor, decay: Decay, runs: Runs, state: LayerState
) -> torch.Tensor:
    """Run the rule, as `delta_net.gated_delta_rule` does."""
    _, num_heads, value_dim, key_dim = state.recurrent.shape
    out = qkv.new_empty(len(qkv), num_heads, value_dim)
    _gated_delta_rule[(ceil_div(value_dim, STATE_ROWS), num_heads, len(runs.table))](
        qkv,
        gates,
        decay.log_rate,
        decay.bias,
        runs.table,
        state.recurrent,
        out,
        NUM_HEADS=num_heads,
        KEY_HEADS=(qkv.shape[1] - num_heads * value_dim) // (2 * key_dim),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_ROWS=STATE_ROWS,
        BLOCK_KEY=next_power_of_2(key_dim),
        num_warps=1,  # with more, prompts take over twice as long
        **pdl_launch_args(),
    )
    return out
