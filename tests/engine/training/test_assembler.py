"""Tensors in any order and any buckets give the image of a load from files, in every format."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.engine.weights.assembler import Assembler, NamedTensor
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.shards import SAFETENSORS_DTYPES
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.run import quantize
from tests.support.driver import Driver
from tests.support.models import all_tensors, as_awq

RECIPES = {
    "compressed-tensors with activation scales": Recipe("max", format="compressed-tensors"),
    "FP8 and NVFP4": Recipe("max", fp8_share=0.5),
}


def assemble(arena, buckets):
    """Stage buckets whose memory is overwritten after each, and return the staged bytes."""
    image = arena.open_staging(is_partial=False)
    assembler = Assembler(image, arena.index, arena.device, arena.launch_lock)
    for bucket in buckets:
        copies = [(name, tensor.to(arena.device, copy=True)) for name, tensor in bucket]
        assembler.add_bucket(NamedTensor(name, SAFETENSORS_DTYPES[str(t.dtype)[6:]], t) for name, t in copies)
        for _, tensor in copies:
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
    assembler.require_finished(is_partial=False)
    return image.buffer.cpu().clone()


@pytest.mark.parametrize("form", ["16-bit", "online", "AWQ", *RECIPES])
def test_any_order_and_any_buckets_give_the_same_image(tiny, tmp_path, monkeypatch, form, placement):
    monkeypatch.setattr("nibbleflow.engine.weights.assembler.MAX_HELD_DEVICE_BYTES", 100_000)
    folder = tiny("qwen3_moe")
    if form == "AWQ":
        folder = as_awq(folder, tmp_path / "out", unconverted=["k_proj"])
    elif form in RECIPES:
        quantize(
            Snapshot("a", folder), tmp_path / "out", RECIPES[form], Calibration("a", ["abc " * 40]), "cpu"
        )
        folder = tmp_path / "out"
    options = {"quantizes_online": form == "online", "emulate_w4a4": form in RECIPES}
    arena = Driver(folder, **placement, **options).engine.backend.arena
    pairs = list(all_tensors(folder).items())

    @settings(max_examples=6)
    @given(st.integers(), st.integers(1, len(pairs)))
    def check(seed, size):
        order = random.Random(seed).sample(pairs, len(pairs))
        arena.open_staging(is_partial=False).buffer.zero_()
        buckets = [order[start : start + size] for start in range(0, len(order), size)]
        assert torch.equal(assemble(arena, buckets), arena.live.buffer.cpu())

    check()


def test_16_bits_are_refused_without_the_flag_and_never_mix_with_packed_parts(tiny, offline):
    plain, packed = all_tensors(tiny("qwen2")), all_tensors(offline("qwen2", 0))
    with pytest.raises(NibbleflowError, match="only with --quantization nvfp4_online"):
        assemble(Driver(offline("qwen2", 0)).engine.backend.arena, [plain.items()])
    mixed = {name: t for name, t in packed.items() if "k_proj" not in name}
    mixed |= {name: t for name, t in plain.items() if "k_proj" in name}
    with pytest.raises(NibbleflowError, match="all in 16 bits, or all packed"):
        assemble(Driver(tiny("qwen2"), quantizes_online=True).engine.backend.arena, [mixed.items()])
