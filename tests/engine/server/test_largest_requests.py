"""Each limit at its maximum runs under a cap of 4 GB. With -s, the peak and the slowest /health are shown."""

import json
import random
import resource
import subprocess
import sys

import pytest

from nibbleflow.engine.server import limits
from tests.support.engine import peak_memory, serving
from tests.support.instant_engine import VOCABULARY
from tests.support.models import copy_of, editing_json

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("largest requests"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc"),
]
CAP = 4_000_000_000
BODY_BYTES = 128 << 20
GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"
INSTANT_WORKER = """
import sys
if "nibbleflow.engine.worker" in sys.orig_argv:
    from nibbleflow.engine import choice
    from tests.support.instant_engine import InstantEngine
    choice.start_engine = InstantEngine
"""
# It has a process of its own, so that this one's pauses are not counted.
WATCH_HEALTH = """
import select, sys, time
from http.client import HTTPConnection
slowest = 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    started = time.monotonic()
    connection = HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    connection.close()
    slowest = max(slowest, time.monotonic() - started)
print(slowest)
"""
MANY = limits.MAX_GENERATIONS
TOP = limits.MAX_TOP_LOGPROBS
TOP_POSITIONS = limits.MAX_LOGPROB_ENTRIES // (TOP + 1)
PICKED = list(range(1000, 1000 + limits.MAX_PICKED_TOKENS))
HELLO = [{"role": "user", "content": "Hello"}]
SCORED = {"return_logprob": True, "return_text_in_logprobs": True}


def ids(num_prompts, num_tokens=limits.MAX_PROMPT_TOKENS):
    rng = random.Random(0)
    return [rng.choices(range(VOCABULARY), k=num_tokens // num_prompts)] * num_prompts


def sampled(**sampling):
    return {"sampling_params": sampling}


def everything_at_once(**prompts):
    num_new = limits.MAX_OUTPUT_TOKENS // MANY
    scored = [index < limits.MAX_LOGPROB_ENTRIES // num_new for index in range(MANY)]
    sampling = sampled(max_new_tokens=num_new, logit_bias=dict.fromkeys(PICKED, 0.123456789))
    return {
        **prompts,
        **SCORED,
        "return_logprob": scored,
        **sampling,
        "unused": "😀" + "a" * 20_000_000,
    }


ALLOWED = {
    "token ids": (GENERATE, lambda: {"input_ids": ids(125), **sampled(max_new_tokens=1)}),
    "text": (GENERATE, lambda: {"text": ["a b " * 488] * MANY, **sampled(max_new_tokens=1)}),
    "output": (
        GENERATE,
        lambda: {"text": "a", **sampled(n=MANY, max_new_tokens=limits.MAX_OUTPUT_TOKENS // MANY)},
    ),
    "top of one": (
        GENERATE,
        lambda: {"text": "a", **SCORED, "top_logprobs_num": TOP, **sampled(max_new_tokens=TOP_POSITIONS)},
    ),
    "picked in a prompt": (
        GENERATE,
        lambda: {
            "input_ids": [7] * (limits.MAX_LOGPROB_ENTRIES // (1 + TOP + len(PICKED))),
            **SCORED,
            "logprob_start_len": 0,
            "top_logprobs_num": TOP,
            "token_ids_logprob": PICKED,
            **sampled(max_new_tokens=0),
        },
    ),
    "stop strings": (
        GENERATE,
        lambda: {
            "text": "a",
            **sampled(
                n=limits.MAX_STOP_BYTES // limits.MAX_STOP_LENGTH,
                max_new_tokens=300,
                stop=[f"{index:1023} " for index in range(limits.MAX_STOP_STRINGS)],
            ),
        },
    ),
    "parameters for each": (
        GENERATE,
        lambda: {
            "text": ["a"] * MANY,
            "sampling_params": [{"max_new_tokens": 1, "logit_bias": dict.fromkeys(PICKED[:55], 1.5)}] * MANY,
        },
    ),
    "everything with ids": (GENERATE, lambda: everything_at_once(input_ids=ids(MANY))),
    "everything with text": (GENERATE, lambda: everything_at_once(text=["a b " * 488] * MANY)),
    "echoed prompts": (COMPLETIONS, lambda: {"prompt": ids(125), "echo": True, "max_tokens": 1}),
    "scored prompts": (
        COMPLETIONS,
        lambda: {"prompt": ids(33, limits.MAX_LOGPROB_ENTRIES), "echo": True, "logprobs": 0, "max_tokens": 0},
    ),
    "top of a prompt": (
        COMPLETIONS,
        lambda: {"prompt": [7] * TOP_POSITIONS, "echo": True, "logprobs": TOP, "max_tokens": 0},
    ),
    "top of a chat": (
        CHAT,
        lambda: {"messages": HELLO, "logprobs": True, "top_logprobs": TOP, "max_tokens": TOP_POSITIONS},
    ),
    "many chats": (
        CHAT,
        lambda: {
            "messages": HELLO,
            "logprobs": True,
            "n": MANY,
            "max_tokens": limits.MAX_LOGPROB_ENTRIES // MANY,
        },
    ),
    "long chat": (
        CHAT,
        lambda: {"messages": [{"role": "user", "content": "a", "name": "b" * 4000}] * MANY, "max_tokens": 1},
    ),
}
REFUSED = {
    "one text": lambda: b'{"text": "\xf0\x9f\x98\x80%s"}' % (b"a" * (BODY_BYTES - 20)),
    "longest text": lambda: json.dumps({"text": "a" * limits.MAX_PROMPT_CHARACTERS}).encode(),
    "many texts": lambda: json.dumps({"text": ["a b " * 4000] * MANY}).encode(),
    "zeros": lambda: b'{"input_ids": [%s0]}' % (b"0," * (BODY_BYTES // 2 - 20)),
    "one prompt": lambda: b'{"input_ids": [%s0]}' % (b"1000," * (limits.MAX_JSON_VALUES - 2)),
    "wrong types": lambda: b'{"input_ids": [%s0.5]}' % (b"1000," * (limits.MAX_JSON_VALUES - 2)),
    "empty lists": lambda: b'{"input_ids": [%s[]]}' % (b"[]," * (BODY_BYTES // 3 - 20)),
    "one number": lambda: b'{"input_ids": [0.%s]}' % (b"1" * (BODY_BYTES - 30)),
}


@pytest.fixture(scope="module")
def capped(tiny, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("capped")
    folder = copy_of(tiny(), scratch / "model")
    with editing_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"] = []
        # The bytes go last, since Python shares the objects of small numbers.
        words = [f"Ġw{token}" for token in range(256, VOCABULARY)]
        symbols = [*words, *tokenizer["model"]["vocab"]]
        tokenizer["model"]["vocab"] = {symbol: token for token, symbol in enumerate(symbols)}
    with serving(folder, scratch, patch=INSTANT_WORKER) as (process, http):
        resource.prlimit(process.pid, resource.RLIMIT_AS, (CAP, CAP))
        yield process, http


def send(capped, route, content):
    """Return the status and the reply's last bytes, while another process keeps asking for /health."""
    process, http = capped
    peak_memory(process.pid)
    command = [sys.executable, "-c", WATCH_HEALTH, str(http.base_url.port)]
    headers = {"Content-Type": "application/json"}
    size = 0
    ending = b""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        with http.stream("POST", route, content=content, headers=headers, timeout=500) as reply:
            for chunk in reply.iter_raw():
                size += len(chunk)
                ending = (ending + chunk)[-2000:]
        http.get("/health")  # by now it has freed what the request held
        slowest = float(watcher.communicate()[0])
    peak = peak_memory(process.pid)
    sizes = f"{len(content) / 1e6:.0f} MB in, {size / 1e6:.0f} MB out"
    print(f"{sizes}, peak {peak / 1e9:.2f} GB, health {slowest:.2f} s")
    assert process.poll() is None
    return reply.status_code, ending


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ALLOWED)
def test_the_largest_allowed_request(capped, name, stream):
    route, make_body = ALLOWED[name]
    content = json.dumps(make_body() | {"stream": stream}, separators=(",", ":")).encode()
    status, ending = send(capped, route, content)
    assert status == 200 and b'"error"' not in ending, ending
    assert ending.endswith(b"data: [DONE]\n\n" if stream else (b"}", b"}]"))


@pytest.mark.parametrize("name", REFUSED)
def test_the_largest_body_that_is_refused(capped, name):
    status, ending = send(capped, GENERATE, REFUSED[name]())
    assert status in (400, 413) and b"error parsing" not in ending, ending
