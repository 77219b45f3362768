"""Tensors that are read in pieces equal what safetensors reads, wherever the pieces end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.pretrained import reading
from nibbleflow.errors import NibbleflowError

SIZES = (0, 1, 127, 128, 129, 256, 700, 5000)


def write_tensors(folder):
    torch.manual_seed(0)
    tensors = {
        f"{dtype} {size}": torch.randint(100, (size,)).to(dtype)
        for dtype in (torch.bfloat16, torch.float32, torch.uint8)
        for size in SIZES
    }
    save_file(tensors, folder / "model.safetensors")
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    return write_tensors(folder), open_weights(folder)


@given(data=st.data(), piece_bytes=st.sampled_from([256, 1024, 4096, 1 << 20]))
def test_any_tensors_in_any_order(stored, device, data, piece_bytes):
    expected, files = stored
    names = data.draw(st.lists(st.sampled_from(sorted(expected)), unique=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "PIECE_BYTES", piece_bytes)
        actual = reading.read_stored(files, names, torch.device(device))
    assert list(actual) == names
    for name, tensor in actual.items():
        assert tensor.device.type == device and tensor.dtype == expected[name].dtype
        assert torch.equal(tensor.cpu(), expected[name])


def test_a_file_that_has_been_cut_short_is_refused(tmp_path, device):
    names = list(write_tensors(tmp_path))
    files = open_weights(tmp_path)
    shard = tmp_path / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(NibbleflowError, match="changed"):
        reading.read_stored(files, names, torch.device(device))
