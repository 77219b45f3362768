"""The control routes and the trainers' client, against a real server process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import httpx
import pytest
import torch
from safetensors.torch import save_file

from nibbleflow import EngineClient, NibbleflowError, RestartNeededError
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.client.launch import EngineProcess
from nibbleflow.engine.messages import Abort, GenerateRequest, MessageDecoder, RequestFinished
from nibbleflow.engine.server.detokenizer import Detokenizer
from nibbleflow.engine.server.generation import Generation, OutputOptions
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.schema import SamplingParams
from nibbleflow.engine.server.worker_client import WorkerClient
from tests.support.driver import Driver
from tests.support.models import copy_of
from tests.support.services import cli, eventually

GREEDY = {"temperature": 0, "ignore_eos": True}
LONG = GREEDY | {"max_new_tokens": 1000, "n": 64}


@pytest.fixture(scope="module")
def engine(tiny):
    with EngineProcess(tiny(), "cpu") as process:
        process.wait_until_ready()
        yield process


@pytest.fixture
def client(engine, tiny):
    with EngineClient(engine.url, timeout=60) as client:
        yield client
        client.abort()
        client.resume()
        client.reload(tiny())


@pytest.fixture
def http(engine):
    with httpx.Client(base_url=engine.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def in_background(client, http):
    """Start a generation, and return its future once the engine has it."""
    with ThreadPoolExecutor(4) as pool:

        def start(sampling, **options):
            future = pool.submit(client.generate, ["Once"], sampling, **options)
            eventually(lambda: http.get("/flush_cache").status_code == 400)
            return future

        yield start
        client.abort()


def served(client):
    (reply,) = client.generate(["hi"], GREEDY | {"max_new_tokens": 8})
    return reply["output_ids"], reply["meta_info"]["weight_version"], client.model_info()["model_path"]


def finish_reasons(replies):
    return {reply["meta_info"]["finish_reason"]["type"] for reply in replies}


def test_the_load_is_reported_as_sglangs_router_reads_it(http):
    (load,) = http.get("/get_load").json()
    assert (load["num_reqs"], load["num_waiting_reqs"], load["num_tokens"]) == (0, 0, 0)


def test_reloading(client, tiny):
    before = served(client)
    reloaded = client.reload(tiny(seed=1), "step-7")
    after = served(client)
    assert reloaded.weight_version == "step-7" and 0 < reloaded.phases["total"] <= reloaded.seconds
    assert after[0] != before[0] and after[1:] == ("step-7", str(tiny(seed=1)))
    with pytest.raises(NibbleflowError, match=r"HTTP 400.*no such folder"):
        client.reload("/no/such/folder")
    with pytest.raises(RestartNeededError, match="qk_norm"):
        client.reload(tiny("qwen3"))
    assert served(client) == after
    client.reload(tiny())
    assert served(client) == before


def test_no_cached_token_survives_even_if_asked_to(client, http, tiny):
    def cached():
        return client.generate(["a long prefix " * 9], {"max_new_tokens": 1})[0]["meta_info"]["cached_tokens"]

    assert (cached(), cached()) == (0, 112)
    body = {"model_path": str(tiny(seed=1)), "flush_cache": False, "keep_pause": True, "token_step": 3}
    reply = http.post("/update_weights_from_disk", json=body).json()
    assert (reply["success"], reply["num_paused_requests"], cached()) == (True, 0, 0)


def test_a_retracted_request_starts_again_on_the_new_weights(client, in_background, tiny):
    sampling = GREEDY | {"max_new_tokens": 700}
    running = in_background(sampling, return_logprob=True, logprob_start_len=0)
    with client.paused():
        client.reload(tiny(seed=1), "new")
        assert not running.done()
    (restarted,) = running.result()
    (fresh,) = client.generate(["Once"], sampling)
    meta = restarted["meta_info"]
    assert (restarted["text"], meta["weight_version"]) == (fresh["text"], "new")
    assert (len(meta["input_token_logprobs"]), len(meta["output_token_logprobs"])) == (4, 700)


def test_an_answer_that_met_its_stop_string_just_before_a_restart_keeps_its_version(tiny):
    async def race():
        tokenizer = load_tokenizer(tiny())
        options = OutputOptions("r", SamplingParams(stop=["!"]), False)
        generation = Generation(GenerateRequest(0, [5], 9), options, Detokenizer(tokenizer))
        assert [generation.add_token(token) for token in tokenizer.encode("a!").ids] == [False, True]
        generation.begin(0, "old")
        assert not generation.restart()
        generation.end(RequestFinished(0, "abort", 0, "new"))
        return generation.reply()

    reply = asyncio.run(race())
    assert (reply["text"], reply["meta_info"]["weight_version"], finish_reasons([reply])) == (
        "a",
        "old",
        {"stop"},
    )


def test_pausing_aborts_by_default_and_holds_new_requests(client, http, in_background):
    running = in_background(LONG)
    assert http.post("/pause_generation", json={}).json()["status"] == "ok"
    assert finish_reasons(running.result()) == {"abort"}
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(served, client)
        assert not wait([held], 0.5).done and client.is_healthy()
        assert http.post("/continue_generation").json()["status"] == "ok"
        assert len(held.result()[0]) == 8


def test_aborting_by_rid_spares_the_others(client, http, in_background):
    spared = in_background(GREEDY | {"max_new_tokens": 600}, rid="job-10")
    named = in_background(LONG, rid="job-1")
    assert http.post("/abort_request", json={"rid": "unknown"}).status_code == 200
    eventually(lambda: client.abort("job-1") or named.done())
    assert (finish_reasons(named.result()), finish_reasons(spared.result())) == ({"abort"}, {"length"})


def test_an_abort_reaches_a_request_that_is_still_being_tokenized():
    async def race():
        async def tokenize():
            worker.abort_by_rid("late")
            return [
                SimpleNamespace(rid=rid, request=GenerateRequest(i, [5], 9))
                for i, rid in enumerate(["other", "late"])
            ], True

        worker = WorkerClient(ServerOptions())
        sent = bytearray()
        worker.info = {"max_running_requests": 2}
        worker.connection_made(SimpleNamespace(write=sent.extend, is_closing=lambda: False))
        await worker.admit(tokenize())
        return MessageDecoder().feed(sent)

    assert asyncio.run(race())[-1] == Abort([1])


def test_flushing_can_wait(http, in_background):
    running = in_background(GREEDY | {"max_new_tokens": 500})
    assert http.post("/flush_cache?timeout=50").text.startswith("Cache flushed.")
    assert finish_reasons(running.result()) == {"length"}


@pytest.mark.parametrize("abort", [True, False])
def test_renaming_the_version(client, http, in_background, abort):
    old = served(client)[1]
    running = in_background(GREEDY | {"max_new_tokens": 900})
    reply = http.post("/update_weight_version", json={"new_version": "v2", "abort_all_requests": abort})
    assert reply.json()["new_version"] == served(client)[1] == "v2"
    assert finish_reasons(running.result()) == {"abort" if abort else "length"}
    assert running.result()[0]["meta_info"]["weight_version"] == old


def test_the_weights_checker(client, http, tiny):
    def status(action):
        return http.post("/weights_checker", json={"action": action}).status_code

    assert (status("compare"), status("snapshot"), status("compare")) == (400, 200, 200)
    client.reload(tiny(seed=1))
    assert status("compare") == 400
    assert client.checksum() == http.get("/weights_checker").json()["ranks"][0]["per_gpu_checksum"]
    assert client.checksum() == Driver(tiny(seed=1)).checksum()


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/pause_generation", {"mode": "later"}, "mode: Input should be 'abort', 'retract' or 'in_place'"),
        ("/abort_request", {}, "Give a rid"),
        ("/update_weight_version", {"new_version": ""}, "new_version"),
        ("/weights_checker", {"action": "reset_tensors"}, "not supported"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gAR9"]}, "/update_weights_from_disk"),
        ("/update_weights_from_disk", {}, "model_path: Field required"),
        ("/update_weights_from_disk", {"model_path": "x", "load_format": "pt"}, "load_format"),
        ("/update_weights_from_disk", {"model_path": "a\0b"}, "must be a folder"),
        ("/update_weights_from_disk", {"model_path": "nobody@production"}, "nobody"),
        ("/flush_cache?timeout=-1", None, "timeout"),
    ],
)
def test_a_bad_call_gets_a_400_that_names_the_cause(http, route, body, cause):
    reply = http.post(route, json=body)
    assert reply.status_code == 400 and cause in reply.json()["message"]


def test_a_model_path_may_be_a_hub_id_a_prefix_or_an_alias(tiny, hub, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_HOME", str(tmp_path / "home"))
    store = f"s3://{bucket.name}/store"
    a = tiny()
    b = tiny(seed=1)
    hub.publish("owner/model", a)
    hub.publish("owner/model", b, "next")
    for path in copy_of(b, tmp_path / "plain").iterdir():
        bucket.upload_file(path, f"step-1/{path.name}")
    save_file({"model.norm.weight": torch.ones(128)}, tmp_path / "norm.safetensors")
    bucket.upload_file(tmp_path / "norm.safetensors", "step-2/norm.safetensors")
    version = cli("push", a, "--name", "m", "--store", store, "--json")["version"]
    cli("promote", f"m@{version}", "--store", store, "--force", "--reason", "a test")

    with EngineProcess(a, "cpu", [f"--store={store}"]) as engine:
        client = engine.wait_until_ready()
        on_a = client.checksum()
        on_b = Driver(b).checksum()
        for path, expected in [(f"s3://{bucket.name}/step-1", on_b), ("m@production", on_a)]:
            client.reload(path)
            assert (client.checksum(), client.model_info()["model_path"]) == (expected, path)
        client.reload("owner/model", revision="next")
        assert client.checksum() == on_b
        client.reload(f"s3://{bucket.name}/step-2", partial=True)
        assert client.checksum() not in (on_a, on_b)
        bucket.upload_file(b / "model.safetensors", f"store/models/m/versions/{version}/model.safetensors")
        with pytest.raises(NibbleflowError, match="differs from the hash"):  # though a sound copy is cached
            client.reload(f"{store}/models/m/versions/{version}")
        client.reload("owner/model")
        assert client.checksum() == on_a
    assert not list((tmp_path / "home").glob("*/s3-*")) and not list((tmp_path / "home" / "work").iterdir())
