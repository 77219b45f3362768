"""Over HTTP, every wait ends or shows its reason, and no request takes much more memory than it may."""

import asyncio
import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow import EngineClient, NibbleflowError
from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine.server import bodies, http_server
from nibbleflow.engine.server.chat_renderer import ChatRenderer
from nibbleflow.engine.server.pacing import json_pieces
from tests.support.engine import GREEDY, events, generate, metrics, peak_memory, serving
from tests.support.models import copy_of, write_model
from tests.support.services import eventually, gone

pytestmark = pytest.mark.xdist_group("waits")
CONTEXT = 131_072
ENDLESS = {"text": "a", "sampling_params": GREEDY | {"max_new_tokens": 100_000}}
NESTED_LOOPS = (
    "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}"
    "{{ a.content * (copies or 1) }}{% endfor %}"
)
IMPATIENT = """
import sys
if "serve" in sys.orig_argv:
    from nibbleflow.engine.server import guard, http_server, serve, worker_client
    serve.PROGRESS_SECONDS = 0.2
    guard.BODY_STALL_SECONDS = 1
    http_server.WATCH_SECONDS = 0.2
    http_server.CLIENT_SECONDS = 2
    worker_client.MIN_STUCK_SECONDS = 0
    worker_client.HEALTH_TIMEOUTS_UNTIL_STUCK = 2
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("long"), "qwen2", max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(NESTED_LOOPS)
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    flags = ["--reload-hold-timeout=2", f"--max-total-tokens={CONTEXT + 64}", "--max-running-requests=32"]
    with serving(model, tmp_path_factory.mktemp("server"), *flags) as started:
        yield started


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(12)
    yield pool
    pool.shutdown(wait=False)


def chat(http, num_messages, **fields):
    messages = [{"role": "user", "content": "a"}] * num_messages
    return http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 2, **fields})


def test_a_reload_beside_a_long_request_is_visible_and_can_be_given_up(server, model, tmp_path, pool):
    _, http = server
    client = EngineClient(str(http.base_url))
    new = copy_of(model, tmp_path / "new")
    version = client.model_info()["weight_version"]
    long = pool.submit(http.post, "/generate", json=ENDLESS)
    eventually(lambda: metrics(http)["num_running_reqs"])

    with pytest.raises(NibbleflowError, match=r"timeout of 1 s is over.*\n.*old weights"):
        client.reload(new, "late", timeout=1)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/update_weights_from_disk", json={"model_path": str(new)}, timeout=1)
    eventually(lambda: client.model_info()["reload"] is None, 20)
    with pytest.raises(NibbleflowError, match="not the expected 0123"):
        client.reload(new, expected_weight_hash="0123")

    reload = pool.submit(client.reload, new, "new", expected_weight_hash=client.hash_weights(new))
    eventually(lambda: metrics(http)["reload_holds_new_requests"])
    assert generate(http, {"max_new_tokens": 2}, text="b")["meta_info"]["weight_version"] == version
    for route in ("/health", "/model_info", "/server_info"):
        state = http.get(route).raise_for_status().json()["reload"]
        assert (state["phase"], state["holds_new_requests"]) == ("drain", False) and state["seconds"] > 1
    assert metrics(http)["reload_in_progress"] and not (long.done() or reload.done())
    client.abort()
    assert long.result().json()["meta_info"]["weight_version"] == version
    assert reload.result().weight_version == "new"
    eventually(lambda: not http.get("/health").content)


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        (
            "/generate",
            {
                "text": "a",
                "return_logprob": True,
                "top_logprobs_num": 256,
                "sampling_params": {"n": 8192, "max_new_tokens": 250},
            },
            "4,194,304 log-probability entries",
        ),
        (
            "/generate",
            {
                "text": "a" * 5000,
                "return_logprob": True,
                "logprob_start_len": 0,
                "token_ids_logprob": [1] * 1024,
            },
            "log-probability entries",
        ),
        (
            "/v1/completions",
            {"prompt": "a" * 20_000, "echo": True, "logprobs": 256},
            "log-probability entries",
        ),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 256},
            "log-probability entries",
        ),
        ("/v1/completions", {"prompt": "a", "n": 8192, "max_tokens": 100_000}, "16,777,216 new tokens"),
        ("/v1/completions", {"prompt": "a", "n": 8192, "stop": "b" * 1024}, "524,288 bytes"),
        ("/generate", {"input_ids": [[]] * 600_000}, "500,000 may be other than numbers"),
    ],
)
def test_a_request_past_a_limit_is_refused_by_name(server, route, body, limit):
    reply = server[1].post(route, json=body)
    assert reply.status_code in (400, 413) and limit in reply.text


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("text", ["a b " * 1_000_000, ["a b " * 50_000] * 20], ids=["one", "batch"])
def test_a_text_that_cannot_fit_costs_little_more_than_its_body(server, text):
    process, http = server
    peak_memory(process.pid)
    before = peak_memory(process.pid)
    reply = http.post("/generate", json={"text": text})
    assert reply.status_code == 400 and f"of {CONTEXT}" in reply.text
    assert peak_memory(process.pid) - before < 80e6


def test_a_large_reply_says_what_small_ones_do(server):
    _, http = server
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 256}
    body = {"text": "abc" * 100, "sampling_params": GREEDY | {"max_new_tokens": 3}, **scoring}
    reply = http.post("/generate", json=body)
    assert "content-length" not in reply.headers
    large = reply.json()["meta_info"]["input_top_logprobs"]
    streamed = events(http.post("/generate", json=body | {"stream": True}))[-1]["meta_info"]
    small = http.post("/generate", json=body | {"top_logprobs_num": 2}).json()["meta_info"]
    assert [row[:2] for row in large[1:]] == small["input_top_logprobs"][1:]
    assert streamed["input_top_logprobs"] == large
    reply = chat(http, 1, logprobs=True, top_logprobs=256, n=16, max_tokens=20, ignore_eos=True)
    assert "content-length" not in reply.headers
    positions = [position for choice in reply.json()["choices"] for position in choice["logprobs"]["content"]]
    assert [len(position["top_logprobs"]) for position in positions] == [256] * 320


@pytest.mark.slow
def test_chats_that_share_a_process_with_one_that_ends_it_are_rendered():
    template = "{{ 1 if endless and 9 ** (9 ** messages[0].content) else messages[0].content }}"

    async def render_all():
        renderer = ChatRenderer()
        chats = [
            renderer.render(ChatConfig(template), [{"content": index}], {"endless": index == 9}, False, 0)
            for index in range(40)
        ]
        answers = await asyncio.gather(*chats, return_exceptions=True)
        await renderer.close()
        return answers

    answers = asyncio.run(render_all())
    assert "takes more than 5 s" in str(answers.pop(9))
    assert answers == [str(index) for index in range(40) if index != 9]


texts = st.text('a\\",[{u', max_size=6)
documents = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(1e-9) | texts,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(texts, inner, min_size=1),
)


@given(documents, st.integers(1, 9))
def test_values_are_counted_wherever_the_body_is_cut(document, scan_bytes):
    def count(value):
        if not isinstance(value, list | dict):
            return 1, type(value) not in (int, float)
        counts = [count(item) for item in (value if isinstance(value, list) else value.values())]
        num_keys = len(value) if isinstance(value, dict) else 0
        return sum(leaves for leaves, _ in counts), 1 + num_keys + sum(others for _, others in counts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "SCAN_BYTES", scan_bytes)
        assert bodies.count_values(json.dumps(document).encode()) == count(document)
    assert json.loads(b"".join(json_pieces(document))) == document


def test_a_template_has_limits_and_others_go_on(server, pool):
    _, http = server
    assert "takes over 1 GiB" in chat(http, 1, chat_template_kwargs={"copies": 2 << 30}).text
    assert "a prompt may have" in chat(http, 1, chat_template_kwargs={"copies": 9_000_000}).text
    long = pool.submit(chat, http, 8000)
    while not long.done():
        assert chat(http, 2).status_code == 200
        pool.submit(long.exception, 0.5).exception()
    assert long.result().status_code == 400 and "takes more than 5 s" in long.result().text
    assert chat(http, 40).status_code == 200


@pytest.mark.parametrize(
    "engine",
    [
        "--engine=builtin",
        pytest.param("--engine=reference", marks=pytest.mark.slow),
        pytest.param("--tp=2", marks=pytest.mark.slow),
    ],
)
def test_sigterm_under_load(model, tmp_path, pool, engine):
    flags = [engine, "--shutdown-timeout=4", "--max-running-requests=32"]
    with serving(model, tmp_path, *flags) as (process, http):
        chats = [pool.submit(chat, http, 8000) for _ in range(6)]
        assert chat(http, 2).status_code == 200 and not any(reply.done() for reply in chats)
        http.post("/pause_generation")
        plain = pool.submit(http.post, "/generate", json=ENDLESS)
        completion = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
        streams = [
            pool.submit(http.post, "/generate", json=ENDLESS | {"stream": True}),
            pool.submit(http.post, "/v1/completions", json=completion),
        ]
        short = pool.submit(generate, http, {"max_new_tokens": 25}, text="a")
        eventually(lambda: metrics(http)["num_queue_reqs"] == 4)
        children = psutil.Process(process.pid).children(recursive=True)
        http.post("/continue_generation")
        process.terminate()
        eventually(lambda: http.get("/health").status_code == 503, 3)
        assert "shutting down" in http.post("/generate", json={"text": "a"}).text
        assert len(short.result()["output_ids"]) == 25
        assert (plain.result().status_code, plain.result().json()["code"]) == (503, 503)
        assert [events(stream.result())[-1]["code"] for stream in streams] == [503, 503]
        assert {reply.result().json()["code"] for reply in chats} <= {400, 503}
        assert process.wait(30) == 0
        eventually(lambda: gone(children), 10)
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_reply_that_is_being_sent_gets_the_grace_period(model, tmp_path):
    body = {"text": "a" * 3000, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 256}
    with serving(model, tmp_path, "--shutdown-timeout=60") as (process, http):
        with http.stream("POST", "/generate", json=body) as reply:
            process.terminate()
            time.sleep(http_server.FLUSH_SECONDS + 2)
            assert len(json.loads(reply.read())["meta_info"]["input_top_logprobs"]) == 3000
        assert process.wait(30) == 0


@pytest.mark.slow
def test_stalled_clients_are_dropped_and_a_stuck_worker_ends_the_server(tiny, tmp_path, pool):
    with serving(tiny(), tmp_path, "--health-timeout=2", patch=IMPATIENT) as (process, http):
        assert "Still fetching, loading or compiling" in (tmp_path / "log").read_text()
        head = b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n"
        clients = [socket.create_connection(("127.0.0.1", http.base_url.port), 30) for _ in range(3)]
        for client, sent in zip(clients, (b"", head, head + b"\r\n{"), strict=True):
            client.sendall(sent)
        answers = [client.makefile("rb").read() for client in clients]
        assert answers[:2] == [b"", b""] and answers[2].startswith(b"HTTP/1.1 408")

        (worker,) = psutil.Process(process.pid).children()
        worker.send_signal(signal.SIGSTOP)
        checksum = pool.submit(httpx.post, f"{http.base_url}/weights_checker", timeout=60, trust_env=False)
        eventually(lambda: "silent" in httpx.get(f"{http.base_url}/health", trust_env=False).text)
        assert checksum.result().status_code == 503 and process.wait(30) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_client_that_stops_reading_loses_its_request(model, tmp_path):
    with serving(model, tmp_path, patch=IMPATIENT) as (_, http):
        body = ENDLESS | {"stream": True, "return_logprob": True, "top_logprobs_num": 30}
        with http.stream("POST", "/generate", json=body):
            eventually(lambda: metrics(http)["num_requests_total"] == 1)
