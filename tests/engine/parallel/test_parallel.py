"""Several ranks compute what one does. They talk over gloo; on a GPU they share the card."""

import os
import sys

import httpx
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.checkpoint.snapshot import Snapshot
from nibbleflow.engine.runner import ModelRunner
from nibbleflow.engine.weights.sharding import take_slices
from nibbleflow.errors import NibbleflowError
from nibbleflow.models.families import read_architecture
from nibbleflow.models.sharding import Rank
from nibbleflow.quantize.recipes.coarse import round_coarsely
from tests.engine.test_deterministic import assert_batch_invariant
from tests.models.test_families import assert_driver_matches
from tests.support.driver import Driver, random_tokens
from tests.support.models import SHAPE, as_awq, copy_of, editing_tensors, write_model
from tests.support.services import answers, eventually, free_port, gone, running


def parallel_driver(folder, count, device="cpu", **options):
    return Driver(folder, device, True, tp_size=count, share_gpu=True, mem_fraction_static=0.1, **options)


@given(st.integers(1, 9), st.integers(1, 7), st.integers(2, 8), st.integers(1, 40), st.integers(1, 300))
def test_shards_hold_everything_once_and_keep_blocks_whole(kv_heads, group, count, blocks, vocabulary):
    shape = {"num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads, "head_dim": 16}
    model = read_architecture(
        SHAPE | shape | {"model_type": "llama", "intermediate_size": 16 * blocks, "vocab_size": vocabulary}
    )
    by_name = {p.name: p for p in model.parameters()}
    held = {"0.output": [], "0.down": [], "head": []}
    for shard in ({p.name: p for p in model.parameters(Rank(rank, count))} for rank in range(count)):

        def shard_indices(name, part=0, shard=shard):
            """Return the rows or columns that the shard holds, numbered from 1, as padding is 0."""
            rows, columns = shard[name].slices(part)
            assert all(edge % 16 == 0 for span in columns for edge in span)
            return take_slices(
                torch.arange(by_name[name].columns if columns else by_name[name].parts[part][1]) + 1,
                0,
                rows or columns,
            )

        assert torch.equal(shard_indices("0.qkv"), shard_indices("0.output")) and torch.equal(
            shard_indices("0.gate_up", 1), shard_indices("0.down")
        )
        queries, keys = ((shard_indices("0.qkv", part)[::16] - 1) // 16 for part in (0, 1))
        assert torch.equal(
            keys.repeat_interleave(len(queries) // len(keys))[queries >= 0], queries[queries >= 0] // group
        )
        for name, seen in held.items():
            seen += filter(None, shard_indices(name).tolist())
    assert list(held.values()) == [
        list(range(1, size + 1)) for size in (16 * kv_heads * group, 16 * blocks, vocabulary)
    ]


def test_two_ranks_match_one_where_nothing_divides(tmp_path, device):
    shape = {
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "moe_intermediate_size": 80,
        "vocab_size": 261,
    }
    source = write_model(tmp_path / "source", "qwen3_moe", mlp_only_layers=[0], attention_bias=True, **shape)
    folder = tmp_path / "nvfp4"
    round_coarsely(Snapshot("m", source), folder)
    with parallel_driver(folder, 2, device, chunked_prefill_size=70) as driver:
        assert_driver_matches(driver, folder, device)
        if device == "cpu":
            single_rank = Driver(folder)
            sampling = {"temperature": 1.0, "penalties": (1.0, 0.0, 1.0)}
            actual, expected = (
                d.generate([random_tokens(9)], 30, **sampling)[0] for d in (driver, single_rank)
            )
            assert actual.tokens == expected.tokens
            assert driver.engine.info["weight_bytes"] < 0.7 * single_rank.engine.info["weight_bytes"]


@pytest.mark.parametrize("kind", [pytest.param("gpt2", marks=pytest.mark.slow), "awq"])
def test_three_ranks_in_deterministic_mode(tiny, tmp_path, kind, device):
    """AWQ's groups are split in the middle, and its one KV head is on every rank."""
    source = write_model(tmp_path / "source", "qwen2", num_key_value_heads=1)
    folder = as_awq(source, tmp_path / "awq", 128) if kind == "awq" else tiny("gpt2")
    with parallel_driver(folder, 3, device, deterministic=True) as driver:
        assert_driver_matches(driver, folder, device)
        assert_batch_invariant(driver, 4)


FAIL_ON_REQUEST = """
import pathlib, sys
if "nibbleflow.engine.follower" in sys.orig_argv:
    from nibbleflow.engine.weights.arena import Arena
    def sabotaged(name, original):
        def method(*arguments):
            if (switch := pathlib.Path(__file__).with_name(name)).exists():
                switch.unlink()
                raise RuntimeError("injected")
            return original(*arguments)
        return method
    Arena.prepare, Arena._copy = sabotaged("prepare", Arena.prepare), sabotaged("swap", Arena._copy)
"""


def test_a_reload_commits_on_all_ranks_or_none(tiny, tmp_path, monkeypatch):
    def refuse(_):
        raise NibbleflowError("the canary died")

    (tmp_path / "sitecustomize.py").write_text(FAIL_ON_REQUEST)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    a = tiny()
    b = tiny(seed=1)
    untied = copy_of(b, tmp_path / "untied")
    with editing_tensors(untied) as tensors:  # in rank 1's rows alone
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1] += 1
    with parallel_driver(a, 2) as driver:
        before = (driver.signature(), driver.call("checksum").details)
        for phase in ("prepare", "swap"):
            (tmp_path / phase).touch()
            assert "Rank 1: RuntimeError: injected" in driver.reload(b).message
        assert "differs from the embedding" in driver.reload(untied).message
        with monkeypatch.context() as patch:
            patch.setattr(ModelRunner, "canary", refuse)
            assert "the canary died" in driver.reload(b).message
        assert (driver.signature(), driver.call("checksum").details) == before
        running_request = driver.begin(random_tokens(9), 50)
        assert driver.reload(b).success and len(driver.result(running_request).tokens) == 50
        assert not set(driver.call("checksum").details["ranks"]) & set(before[1]["ranks"])
        assert_driver_matches(driver, b, "cpu")
        assert driver.reload(a).success and (driver.signature(), driver.call("checksum").details) == before


def test_a_dead_rank_stops_the_server(tiny, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [f"--model={tiny()}", f"--port={port}", "--device=cpu", "--tp", "2"]
    with running([sys.executable, "-m", "nibbleflow", "serve", *flags], tmp_path / "log") as server:
        eventually(lambda: answers(f"{url}/health_generate"))
        processes = psutil.Process(server.pid).children(recursive=True)
        body = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 1000, "ignore_eos": True}}
        with httpx.stream("POST", f"{url}/generate", json=body, trust_env=False) as reply:
            lines = reply.iter_lines()
            next(lines)
            next(process for process in processes if "follower" in " ".join(process.cmdline())).kill()
            *_, last, end = filter(None, lines)
        assert "Rank 1 died" in last and end == "data: [DONE]" and server.wait(20) == 1
        eventually(lambda: gone(processes), 10)
    assert "Traceback" not in (tmp_path / "log").read_text()
