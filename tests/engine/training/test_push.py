"""`EngineClient.push`: pushed weights equal a cold start on the offline quantization, or change nothing."""

import asyncio
import random
import time

import pytest
import torch
from safetensors.torch import save

from nibbleflow import AsyncEngineClient, EngineClient, NibbleflowError
from tests.engine.training.conftest import ADMIN_KEY
from tests.support.adapters import load
from tests.support.models import copy_of, editing_tensors
from tests.support.services import eventually
from tests.support.trainer import Trainer, in_buckets

pytestmark = pytest.mark.xdist_group("training")
TRANSPORTS = ["stream", "shared"]
UP = "model.layers.1.mlp.experts.2.up_proj.weight"
STREAM = "/update_weights_from_stream"


def shuffled(tensors, device="cpu"):
    pairs = [(name, tensor.to(device)) for name, tensor in tensors.items()]
    return random.Random(0).sample(pairs, len(pairs))


def assert_every_form_arrives(served, transport):
    own_names = {name: tensor.bfloat16() for name, tensor in load(served.folder(0)).state_dict().items()}
    forms = [(1, served.tensors(1)), (0, own_names), (1, served.packed(1))]
    for step, (seed, tensors) in enumerate(forms):
        pushed = served.client.push(shuffled(tensors, served.device), f"step {step}", transport=transport)
        assert served.holds(seed, f"step {step}") and pushed.transport == transport


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("nibbleflow.client.push.MAX_BUCKET_TENSORS", 5)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_experts_arrive_one_by_one_or_stacked_or_packed_in_any_order(moe, transport):
    assert_every_form_arrives(moe, transport)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_ranks_take_a_model_with_a_tied_head(two_ranks, transport):
    assert_every_form_arrives(two_ranks, transport)
    untied = two_ranks.tensors(0)
    untied["lm_head.weight"] = untied["model.embed_tokens.weight"] + 1
    with pytest.raises(NibbleflowError, match="differs from the embedding"):
        two_ranks.client.push(untied, "untied", transport=transport)
    assert two_ranks.holds(1, "step 2")


@pytest.mark.parametrize(
    ("family", "tp_size"), [("gpt2", 1), pytest.param("qwen2", 2, marks=pytest.mark.slow)]
)
def test_a_dense_model_arrives_by_each_way(serve, peers, family, tp_size, device):
    if tp_size > 1 and device == "cuda":
        pytest.skip("needs two GPUs")
    with serve(family, device, f"--tp={tp_size}") as served, Trainer(served.http, peers, "dense") as trainer:
        for transport in TRANSPORTS:
            assert_every_form_arrives(served, transport)
        for bucket in in_buckets(dict(shuffled(served.tensors(0))), 9):
            assert trainer.send(bucket, weight_version="broadcast").is_success
        assert served.holds(0, "broadcast")


def test_shared_memory_is_chosen_only_for_tensors_on_the_engines_gpu(moe):
    assert moe.client.push(moe.tensors(1), "a").transport == "stream"
    on_its_device = moe.client.push(shuffled(moe.tensors(0), moe.device), "b")
    assert on_its_device.transport == ("shared" if moe.device == "cuda" else "stream")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_sender_may_reuse_one_buffer_for_all_its_tensors(moe, transport):
    scratch = torch.empty(1 << 18, dtype=torch.bfloat16, device=moe.device)
    gathered = ((name, scratch[: t.numel()].view(t.shape).copy_(t)) for name, t in moe.tensors(1).items())
    moe.client.push(gathered, "new", transport=transport)
    assert moe.holds(1, "new")


def with_nan(pairs):
    return [
        (name, tensor.index_fill(0, torch.tensor(3), torch.nan) if name == UP else tensor)
        for name, tensor in pairs
    ]


BROKEN = {
    f"{UP}: missing": lambda pairs: [pair for pair in pairs if pair[0] != UP],
    f"{UP}: holds NaN": with_nan,
    rf"{UP}: shape \[127, 128\], expected \[128, 128\]": lambda pairs: [
        (name, tensor[1:] if name == UP else tensor) for name, tensor in pairs
    ],
    f"{UP}: type I32": lambda pairs: [
        (name, tensor.int() if name == UP else tensor) for name, tensor in pairs
    ],
    "sent twice": lambda pairs: [*pairs, pairs[7]],
    "experts.4.up_proj.weight: not a tensor of": lambda pairs: [
        *pairs,
        (UP.replace(".2.", ".4."), pairs[0][1]),
    ],
    "belongs to a PEFT adapter": lambda pairs: [
        ("model.layers.0.self_attn.q_proj.lora_A.weight", pairs[0][1])
    ],
    "logits that are NaN or infinite": lambda pairs: [
        (name, torch.full_like(tensor, 3e38) if name == "model.norm.weight" else tensor)
        for name, tensor in pairs
    ],
}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_broken_push_names_its_cause_and_changes_nothing(moe, transport):
    for cause, damage in BROKEN.items():
        with pytest.raises(NibbleflowError, match=cause):
            moe.client.push(damage(shuffled(moe.tensors(1))), "new", transport=transport)
        assert moe.holds(0, "old"), cause


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_exception_in_the_trainer_ends_its_update_at_once(moe, transport):
    def failing():
        yield from shuffled(moe.tensors(1))[:30]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        moe.client.push(failing(), "new", transport=transport)
    eventually(lambda: moe.client.model_info()["reload"] is None, 20)
    assert moe.holds(0, "old")


def test_a_partial_push_replaces_whole_fused_matrices(moe, tmp_path):
    new = moe.tensors(1)
    some = {name: new[name] for name in (UP, UP.replace("up_", "gate_"), "model.norm.weight")}
    with pytest.raises(NibbleflowError, match=r"gate_proj\.weight: missing; fused"):
        moe.client.push({UP: new[UP]}, "new", partial=True)
    wrapped = {
        "module." + name.replace("mlp", "_checkpoint_wrapped_module.mlp"): t for name, t in some.items()
    }
    moe.client.push(wrapped, "new", partial=True)
    with editing_tensors(copy_of(moe.folder(0), tmp_path / "merged")) as tensors:
        tensors.update(some)
    assert moe.client.checksum() == moe.cold_checksum(tmp_path / "merged", quantizes_online=True)


def test_a_saved_file_can_be_posted_as_it_is_but_not_a_damaged_one(moe):
    content = save(moe.tensors(1))
    for body, cause in [
        (content[:-10], "The stream ends inside"),
        (content + b"\0", "The stream ends inside a header"),
        (b'{"model_path": "a"}', "not safetensors"),
        (content.replace(b"data_offsets", b"data_offzets"), "not safetensors"),
        (b"", "missing"),
    ]:
        reply = moe.http.post(STREAM, content=body)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert moe.holds(0, "old")
    assert moe.holds(1, moe.http.post(STREAM, content=content).json()["weight_version"])


def test_a_newer_push_replaces_one_that_is_still_open(moe):
    def interrupted():
        pairs = shuffled(moe.tensors(0))
        yield from pairs[:30]
        moe.client.push(moe.tensors(1), "newer")
        yield from pairs[30:]

    with pytest.raises(NibbleflowError, match="A newer update has replaced this one"):
        moe.client.push(interrupted(), "older", transport="shared")
    assert moe.holds(1, "newer")


def test_the_old_weights_serve_until_the_commit(moe):
    versions = []

    def slowly():
        for index, pair in enumerate(moe.tensors(1).items()):
            if index % 20 == 19:
                (reply,) = moe.client.generate([[1, 2]], {"max_new_tokens": 2})
                versions.append(reply["meta_info"]["weight_version"])
            yield pair

    moe.client.push(slowly(), "new", transport="shared")
    assert set(versions) == {"old"} and moe.holds(1, "new")


def test_every_trainers_route_needs_the_admin_key(moe):
    paths = moe.http.get("/openapi.json").json()["paths"]
    routes = [
        path for path in paths if any(word in path for word in ("update", "shared", "memory", "process"))
    ]
    assert len(routes) >= 17
    for route in routes:
        assert moe.http.post(route, headers={"Authorization": "Bearer wrong"}).status_code == 401, route


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ([], "no tensors"),
        ([torch.zeros(2)], r"\(name, tensor\) pairs"),
        (torch.nn.Linear(1, 1), "named_parameters"),
        ({"a": [1]}, "a is a list"),
        ({"a": torch.zeros(2, device="meta")}, "no plain values"),
    ],
)
def test_what_is_no_named_tensor_is_refused_before_anything_is_sent(tensors, cause):
    with pytest.raises(NibbleflowError, match=cause):
        EngineClient("http://127.0.0.1:9").push(tensors, "new")


def test_the_async_client_generates_while_it_pushes_and_aborts_what_is_cancelled(moe):
    async def train():
        async with AsyncEngineClient(moe.process.url, ADMIN_KEY) as engine:
            endless = asyncio.create_task(
                engine.generate([[1]], {"max_new_tokens": 1000, "ignore_eos": True})
            )
            async with engine.paused():
                await asyncio.sleep(0.2)
                endless.cancel()
                rollouts = asyncio.gather(
                    *(engine.generate([[i]], {"max_new_tokens": 2}) for i in range(200))
                )
                await engine.push(moe.tensors(1), "new")
            with pytest.raises(NibbleflowError, match="outside the vocabulary"):
                await engine.generate([[10**6]], {})
            return await rollouts

    replies = asyncio.run(train())
    assert [reply["meta_info"]["weight_version"] for (reply,) in replies] == ["new"] * 200
    assert moe.http.get("/get_load").json()[0]["num_reqs"] == 0
    public = {name for name in dir(EngineClient) if not name.startswith("_")}
    assert public - set(dir(AsyncEngineClient)) == {"hash_weights", "identify"}


def test_a_cancelled_async_push_or_pause_leaves_nothing_behind(moe):
    def slowly():
        for pair in moe.tensors(1).items():
            time.sleep(0.05)
            yield pair

    async def pause_briefly(engine):
        async with engine.paused():
            await asyncio.sleep(60)

    async def give_up():
        async with AsyncEngineClient(moe.process.url, ADMIN_KEY) as engine:
            for call, seconds in [(engine.push(slowly(), "torn"), 0.3), (pause_briefly(engine), 1e-4)]:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, seconds)

    asyncio.run(give_up())  # which waits for any thread that is left
    assert moe.holds(0, "old") and not moe.client.model_info()["paused"]
