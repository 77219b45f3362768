"""The calls that slime and miles make, in their order, with weights broadcast over gloo."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.engine.training.test_push import UP, shuffled, with_nan
from tests.support.services import eventually
from tests.support.trainer import Trainer, in_buckets

pytestmark = pytest.mark.xdist_group("training")
ROLLOUT = {
    "input_ids": [5, 6, 7, 8],
    "sampling_params": {
        "temperature": 0.8,
        "top_p": 1.0,
        "top_k": -1,
        "max_new_tokens": 6,
        "stop": None,
        "stop_token_ids": None,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    },
    "return_logprob": True,
}


@pytest.fixture(scope="module")
def trainer(moe_server, peers):
    with Trainer(moe_server.http, peers) as trainer:
        yield trainer


def succeed(*replies):
    assert [reply.text for reply in replies if reply.status_code != 200] == []


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["message"]


def experts_last(tensors, size=7):
    return in_buckets(dict(sorted(tensors.items(), key=lambda pair: ".experts." in pair[0])), size)


def test_slime_on_the_same_card_releases_trains_updates_and_rolls_out(moe, trainer):
    http = moe.http
    info = http.get("/server_info").json()
    assert (info["tp_size"], info["enable_memory_saver"]) == (1, True)
    for step, (seed, tensors) in enumerate([(1, moe.tensors(1)), (0, moe.packed(0))], 1):
        succeed(http.get("/flush_cache"), trainer.post("/release_memory_occupation"))
        succeed(trainer.post("/resume_memory_occupation", tags=["weights"]))
        succeed(trainer.post("/pause_generation"), http.get("/flush_cache"))
        succeed(trainer.post("/post_process_weights", restore_weights_before_load=True))
        succeed(*[trainer.send(bucket, weight_version=str(step)) for bucket in experts_last(tensors)])
        succeed(trainer.post("/post_process_weights", post_process_quantization=True))
        succeed(trainer.post("/continue_generation"))
        succeed(trainer.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"]))
        assert moe.holds(seed, http.get("/get_weight_version").json()["weight_version"])

        meta = http.post("/generate", json=ROLLOUT | {"return_routed_experts": True}).json()["meta_info"]
        num_tokens = len(ROLLOUT["input_ids"]) + len(meta["output_token_logprobs"])
        routed = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        assert (meta["weight_version"], routed.size) == (str(step), (num_tokens - 1) * 2 * 2)


def test_miles_updates_two_ranks_from_two_pipeline_stages_in_a_session(two_ranks, peers):
    http = two_ranks.http
    succeed(http.get("/health_generate"), http.get("/flush_cache"))
    expected = {"enable_memory_saver": True, "host": "127.0.0.1", "port": http.base_url.port, "nnodes": 1}
    expected |= {"node_rank": 0, "gpu_id_step": 1, "base_gpu_id": 0}
    expected |= {"tp_size": 2, "dp_size": 1, "pp_size": 1, "ep_size": 1}
    assert expected.items() <= http.get("/get_server_info").json().items()
    with (
        Trainer(http, peers, "miles-pp_0") as first,
        Trainer(http, peers, "miles-pp_1") as second,
        ThreadPoolExecutor(1) as rollouts,
    ):
        succeed(first.post("/pause_generation", mode="retract"), http.get("/flush_cache"))
        waiting = rollouts.submit(http.post, "/generate", json=ROLLOUT)
        succeed(first.post("/begin_weight_update", selector="all"))
        assert "already open" in refusal(first.post("/begin_weight_update"))
        for index, bucket in enumerate(in_buckets(dict(shuffled(two_ranks.tensors(1))), 3)):
            flattened = "flattened_bucket" if index % 3 else None
            succeed((first, second)[index % 2].send(bucket, load_format=flattened, selector="all"))
        succeed(first.post("/update_weight_version", new_version="1", abort_all_requests=False))
        assert http.get("/model_info").json()["weight_version"] == "old"
        succeed(first.post("/end_weight_update"), first.post("/continue_generation"))
        assert waiting.result().json()["meta_info"]["weight_version"] == "1"
        assert two_ranks.holds(1, "1")
        assert "No session is open" in refusal(first.post("/end_weight_update"))

        # Without a session, a state dict's tied head comes after the model is complete.
        tensors = two_ranks.tensors(0)
        head = tensors["model.embed_tokens.weight"]
        for version, sent_head in [("2", head), ("3", head + 1)]:
            succeed(first.send(list(tensors.items()), weight_version=version))
            reply = first.send([("lm_head.weight", sent_head)], weight_version=version)
            assert reply.json()["success"] == (version == "2") and two_ranks.holds(0, version)
        assert "already being served" in refusal(reply) and "old weights" not in refusal(reply)
    assert "no group named" in refusal(first.post("/destroy_weights_update_group", group_name="miles-pp_0"))


@pytest.mark.parametrize("has_session", [False, True])
def test_buckets_after_a_bad_one_are_received_and_refused(moe, trainer, has_session):
    if has_session:
        succeed(trainer.post("/begin_weight_update"))
    pairs = with_nan(sorted(moe.tensors(1).items(), key=lambda pair: ".experts.2." not in pair[0]))
    replies = [trainer.send(bucket, weight_version="bad") for bucket in in_buckets(dict(pairs), 12)]
    replies += [trainer.post("/update_weight_version", new_version="bad") for _ in range(2)]
    if has_session:
        replies += [
            trainer.post("/end_weight_update"),
            trainer.post("/update_weight_version", new_version="bad"),
        ]
    assert all(f"{UP}: holds NaN" in refusal(reply) for reply in replies)
    assert moe.holds(0, "old")
    succeed(trainer.post("/continue_generation"), trainer.post("/update_weight_version", new_version="meant"))


@pytest.mark.parametrize(
    "last_call", ["/end_weight_update", "/continue_generation", "/update_weight_version"]
)
def test_a_missing_tensor_is_named_when_the_trainer_moves_on(moe, trainer, last_call):
    succeed(trainer.post("/pause_generation"))
    if last_call == "/end_weight_update":
        succeed(trainer.post("/begin_weight_update"))
    tensors = moe.tensors(1)
    del tensors[UP]
    succeed(*[trainer.send(bucket, weight_version="short") for bucket in experts_last(tensors, 30)])
    assert f"{UP}: missing" in refusal(trainer.post(last_call, new_version="short"))
    assert moe.holds(0, "old")
    assert moe.client.model_info()["paused"] == (last_call != "/continue_generation")


def test_halves_of_two_attempts_are_never_mixed(moe, trainer):
    old_half, _ = experts_last(moe.tensors(0), 30)
    first_half, second_half = experts_last(moe.tensors(1), 30)
    succeed(trainer.send(old_half), trainer.post("/pause_generation"), trainer.send(second_half))
    assert "missing" in refusal(trainer.post("/continue_generation"))

    succeed(trainer.post("/begin_weight_update"), trainer.send(old_half, weight_version="1"))
    assert "the versions 1 and 2" in refusal(trainer.send(second_half, weight_version="2"))
    succeed(trainer.post("/continue_generation"))  # its trainer never ends that session

    succeed(trainer.send(old_half, weight_version="1"))
    assert "missing" in refusal(trainer.send(second_half, weight_version="2"))
    assert moe.client.model_info()["weight_version"] == "old"
    succeed(trainer.send(first_half, weight_version="2"))
    assert moe.holds(1, "2")


def test_a_broadcast_that_is_shorter_than_announced_is_refused(moe, trainer):
    norm = moe.tensors(1)["model.norm.weight"]
    reply = trainer.announce([("model.norm.weight", norm)], weight_version="short")
    trainer.broadcast([norm[:64]])
    assert "model.norm.weight: holds NaN" in refusal(reply.result())


@pytest.mark.parametrize(
    "fault", [{"dtypes": ["float7"]}, {"shapes": [[8]]}, {"group_name": "mistyped"}], ids=str
)
def test_a_bucket_that_cannot_be_received_frees_the_trainer_and_spares_the_engine(moe, peers, fault):
    norm = moe.tensors(1)["model.norm.weight"]
    with Trainer(moe.http, peers, "doomed") as doomed:
        reply = doomed.announce([("model.norm.weight", norm)], **fault)
        with pytest.raises(RuntimeError, match=r"Connection|Broken pipe"):  # and not its timeout
            doomed.broadcast([norm, norm])
        assert "has left" in refusal(reply.result())
    assert moe.holds(0, "old")


def test_a_trainer_that_falls_silent_is_given_up(serve):
    with serve("llama", "cpu", "--weight-update-timeout=1") as served:
        succeed(served.http.post("/begin_weight_update"))
        eventually(lambda: served.client.model_info()["reload"])
        served.client.reload(served.folder(1), "after")  # which has to wait for it
        assert "Nothing came from the trainer for 1 s" in refusal(served.http.post("/end_weight_update"))
        meeting = {"master_address": "127.0.0.1", "master_port": 9, "rank_offset": 1, "world_size": 2}
        join = "/init_weights_update_group"
        assert "nothing came for 1 s" in refusal(served.http.post(join, json=meeting | {"backend": "gloo"}))
        assert "must be gloo" in refusal(served.http.post(join, json=meeting))
        assert "--enable-memory-saver" in refusal(served.http.post("/release_memory_occupation"))
        asking = ROLLOUT | {"return_routed_experts": True}
        assert "--enable-return-routed-experts" in refusal(served.http.post("/generate", json=asking))


@pytest.mark.gpu
def test_nccl_carries_the_buckets(serve, peers, monkeypatch):
    # NCCL refuses two ranks on one card unless each takes the other for another host.
    for name, value in {
        "SOCKET_IFNAME": "lo",
        "IB_DISABLE": "1",
        "CUMEM_ENABLE": "0",
        "HOSTID": "engine",
    }.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
    with serve("qwen3_moe", "cuda") as served:
        os.environ["NCCL_HOSTID"] = "trainer"
        with Trainer(served.http, peers, "over-nccl", "nccl") as trainer:
            tensors = dict(shuffled(served.tensors(1), "cuda"))
            succeed(*[trainer.send(bucket, weight_version="1") for bucket in in_buckets(tensors, 9)])
            torch.cuda.synchronize()
        assert served.holds(1, "1")
