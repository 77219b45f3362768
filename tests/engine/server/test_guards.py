"""Keys, limits, launch flags, and requests that are meant to break the server."""

import asyncio
import json
import logging
import resource

import aiohttp
import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from nibbleflow.cli.sglang_flags import accept_or_refuse
from nibbleflow.client.launch import EngineProcess
from nibbleflow.engine.server.schema import NEUTRAL_SAMPLING, GenerateBody
from nibbleflow.errors import UsageError
from tests.support.engine import GREEDY, ONE_SERVER, generate, metrics, stream
from tests.support.services import cli, eventually

pytestmark = ONE_SERVER
USER, ADMIN = ({"Authorization": f"Bearer {key}"} for key in ("user-key", "admin-key"))
SGLANG_LAUNCH = """
    --tp 1 --quantization modelopt_fp4 --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.7 --dp-size=1
    --moe-runner-backend flashinfer_trtllm --cuda-graph-max-bs 32 --trust-remote-code --enable-metrics
    --json-model-override-args {"max_position_embeddings":300} --served-model-name org/tiny
    --enable-deterministic-inference --incremental-streaming-output --return-original-logprob
    --api-key user-key --admin-api-key admin-key --chunked-prefill-size -1
    --max-running-requests 2 --max-queued-requests 3 --max-body-bytes 5000
"""


@pytest.fixture(scope="module")
def strict(tiny):
    with EngineProcess(tiny(nvfp4=True), "cpu", SGLANG_LAUNCH.split()) as process:
        process.wait_until_ready()
        with httpx.Client(base_url=process.url, headers=USER, timeout=60, trust_env=False) as client:
            yield client


def test_launch_flags_take_effect_and_keys_are_not_shown(strict):
    info = (reply := strict.get("/get_server_info")).json()
    assert (info["context_length"], info["kv_cache_dtype"], info["mem_fraction_static"]) == (
        300,
        "fp8_e4m3",
        0.7,
    )
    assert info["internal_states"] and "-key" not in reply.text
    assert strict.get("/v1/models/org/tiny").json()["max_model_len"] == 300
    unseeded, seeded = (
        generate(strict, {"temperature": 1} | seed, text="a") for seed in ({}, {"sampling_seed": 42})
    )
    pieces = stream(strict, {"temperature": 1}, text="a")
    assert unseeded["text"] == seeded["text"] == "".join(piece["text"] for piece in pieces)
    assert [token for piece in pieces for token in piece["output_ids"]] == seeded["output_ids"]
    greedy, cool = (
        generate(strict, {"temperature": t, "top_k": 1}, text="a", return_logprob=True)["meta_info"]
        for t in (0, 0.3)
    )
    assert greedy["output_token_logprobs"] == cool["output_token_logprobs"]


def test_other_flags_say_what_is_used_instead_or_are_refused(tiny, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("nibbleflow"), "propagate", True)
    accept_or_refuse(
        ["--moe-runner-backend", "auto", "--page-size=16", "--moe-runner-backend", "flashinfer_trtllm"]
    )
    (warning,) = caplog.messages
    assert "flashinfer_trtllm is not used" in warning and "grouped W4A16 kernel" in warning
    for flags in (["--dp-size", "2"], ["--enable-lora"], ["--load-format", "pt"], ["--dtype"]):
        with pytest.raises(UsageError, match=flags[0]):
            accept_or_refuse(flags)
    assert "checkpoint is 16-bit" in cli(
        "serve", "--model", tiny(), "--port=0", "--quantization=awq", status=2
    )


def test_the_help_lists_flags_that_are_accepted():
    listed = cli("serve", "--help").partition("change nothing:")[2].strip().splitlines()
    assert {"--trust-remote-code", "--expert-parallel-size 1", "--dtype"} <= {line.strip() for line in listed}


def test_each_route_needs_its_key(strict):
    def statuses(method, route):
        with httpx.Client(base_url=strict.base_url, trust_env=False) as bare:
            return [
                bare.request(method, route, headers=h).status_code
                for h in ({}, {"Authorization": "x"}, USER, ADMIN)
            ]

    for route in ("/health", "/health_generate", "/ready", "/metrics"):
        assert statuses("GET", route) == [200] * 4
    for route in ("/model_info", "/server_info", "/v1/models"):
        assert statuses("GET", route) == [401, 401, 200, 200]
    assert statuses("POST", "/generate") == [401, 401, 400, 400]
    for route in ("/flush_cache", "/flush%5Fcache", "/continue_generation", "/weights_checker"):
        assert statuses("POST", route) == [401, 401, 401, 200]
    assert strict.post("/update_weights_from_disk/").json()["error"] == "Unauthorized"


def test_a_large_body_and_a_full_queue_are_refused(strict):
    body = json.dumps({"text": "a" * 6000}).encode()
    as_json = {"Content-Type": "application/json"}
    for content in (body, iter([body[:3000], body[3000:]])):
        reply = strict.post("/generate", content=content, headers=as_json)
        assert reply.status_code == 413 and "--max-body-bytes" in reply.text
    assert "at most 5 generations" in strict.post("/generate", json={"text": ["a"] * 6}).text
    strict.post("/pause_generation", headers=ADMIN)
    with strict.stream("POST", "/generate", json={"text": ["a"] * 5, "stream": True}):
        reply = strict.post("/v1/completions", json={"prompt": "a", "stream": True})
        assert reply.status_code == 503 and "queue is full" in reply.text
    strict.post("/continue_generation", headers=ADMIN)
    eventually(lambda: strict.post("/generate", json={"text": "a"}).status_code == 200)


def test_metrics_count_what_was_served(http):
    before = metrics(http)
    for _ in range(2):
        generate(http, {"max_new_tokens": 7}, input_ids=[list(range(100, 140))])
    after = metrics(http)
    expected = {"num_requests_total": 2, "prompt_tokens_total": 80, "generation_tokens_total": 14}
    expected |= {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 12}
    expected |= {"e2e_request_latency_seconds_bucket": 2, "cached_tokens_total": 32}
    assert {name: after[name] - before[name] for name in expected} == expected
    assert after["gen_throughput"] > 0 and after["cache_hit_rate"] > 0 and after["token_usage"] == 0


EDGES = [
    0,
    -1,
    1,
    2,
    259,
    260,
    2**31,
    2**63,
    -(2**63) - 1,
    10**30,
    1e-320,
    1e308,
    0.5,
    float("nan"),
    float("inf"),
]
junk = st.recursive(
    st.sampled_from([*EDGES, None, True, False, "", "a", "7", "\ud800", "\0", "{{ 7 }}"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["1", "role", "text", "\udfff"]), inner, max_size=2)
    ),
    max_leaves=3,
)
VALID_BODIES = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 3}},
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3},
    "/abort_request": {"rid": "x"},
    "/weights_checker": {"action": "checksum"},
    "/update_weights_from_disk": {"model_path": "/no/such/folder"},
}


@pytest.fixture(scope="module")
def fields(http):
    """List the fields of each route's body, from the server's own OpenAPI document."""
    document = http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    sampling = [*schemas["SamplingParams"]["properties"], *NEUTRAL_SAMPLING]
    paths_by_route = {}
    for route in VALID_BODIES:
        body_spec = json.dumps(document["paths"][route]["post"]["requestBody"])
        (body,) = (schema for name, schema in schemas.items() if f'/{name}"' in body_spec)
        paths_by_route[route] = [[name] for name in body["properties"]]
    paths_by_route["/generate"] += [["sampling_params", name] for name in sampling]
    for route in ("/v1/completions", "/v1/chat/completions"):
        paths_by_route[route] += [[name] for name in [*sampling, "seed", "min_tokens", "tools", "best_of"]]
    return paths_by_route


@settings(max_examples=1200)
@given(st.data())
def test_no_body_causes_a_500_or_a_hang(http, fields, data):
    route = data.draw(st.sampled_from([*VALID_BODIES, *list(VALID_BODIES)[:3] * 3]))
    body = json.loads(json.dumps(VALID_BODIES[route]))
    paths = data.draw(st.lists(st.sampled_from(fields[route]), min_size=1, max_size=2))
    for *parent, name in sorted(paths, key=len, reverse=True):
        if name == "model_path":  # any text would be looked for on the hub
            body[name] = data.draw(junk.filter(lambda value: not isinstance(value, str)))
        elif name != "max_new_tokens" or data.draw(st.booleans()):
            (body[parent[0]] if parent else body)[name] = data.draw(junk)
    if "input_ids" in body:
        body.pop("text")
    reply = http.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert reply.status_code in (200, 400) and '"code":500' not in reply.text, reply.text


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe", b"[" * 100_000, b'{"text": ' + b"9" * 9000 + b"}"], ids=len
)
def test_bodies_that_are_not_json(http, content):
    for route in VALID_BODIES.keys() - {"/weights_checker"}:
        assert (
            http.post(route, content=content, headers={"Content-Type": "application/json"}).status_code == 400
        )


def test_a_long_list_of_bad_values_is_described_once():
    many = [1.5] * 50_000
    sampling = [
        {"logit_bias": dict.fromkeys(map(str, range(50_000)))},
        dict.fromkeys(map(str, range(50_000)), 1),
        {"stop": many},
    ]
    for body in [
        *({name: many} for name in GenerateBody.model_fields),
        *({"sampling_params": s} for s in sampling),
    ]:
        with pytest.raises(ValidationError) as caught:
            GenerateBody(**body)
        assert caught.value.error_count() < 40


def test_two_thousand_connections_at_once_leave_nothing_behind(http, engine):
    async def ask(session, number):
        body = {
            "text": f"{number % 7}",
            "stream": number % 2 == 0,
            "sampling_params": GREEDY | {"max_new_tokens": 4},
        }
        async with session.post("/generate", json=body) as reply:
            if number % 10 == 0:
                return reply.close()
            text = await reply.text()
            assert reply.status == 200 and '"length":4' in text
            return None

    async def crowd():
        async with aiohttp.ClientSession(engine.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            engine.client.pause()
            asking = asyncio.gather(*(ask(session, number) for number in range(2223)))
            await asyncio.to_thread(eventually, lambda: metrics(http)["num_queue_reqs"] == 2000)
            assert front.num_fds() > 2000 and http.get("/health").status_code == 200
            engine.client.resume()
            await asking

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    front = psutil.Process(engine.pid)
    memory = []
    files = front.num_fds()
    for _ in range(3):
        asyncio.run(crowd())
        eventually(lambda: front.num_fds() <= files + 2, 10)
        memory.append(front.memory_info().rss)
    assert memory[2] - memory[1] < 20e6 and http.post("/flush_cache").status_code == 200
    assert metrics(http)["token_usage"] == 0
