"""Streaming from /generate."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.engine.server.detokenizer import Detokenizer, IncrementalDetokenizer
from tests.support.engine import GREEDY, ONE_SERVER, events, generate, metrics, stream
from tests.support.services import eventually

pytestmark = ONE_SERVER
SAMPLED = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 200}
ENDLESS = {"text": "a", "stream": True, "sampling_params": GREEDY | {"max_new_tokens": 1000}}


def test_events_are_cumulative_and_end_in_the_plain_reply(http):
    whole = generate(http, SAMPLED, text="go", return_logprob=True, top_logprobs_num=2)
    *early, last = stream(http, SAMPLED, text="go", return_logprob=True, top_logprobs_num=2)
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    assert last["meta_info"].keys() == whole["meta_info"].keys() and len(early) > 1
    for event in early:
        meta = event["meta_info"]
        count = len(event["output_ids"])
        assert whole["text"].startswith(event["text"]) and event["output_ids"] == whole["output_ids"][:count]
        assert (meta["finish_reason"], meta["weight_version"]) == (None, whole["meta_info"]["weight_version"])
        assert meta["completion_tokens"] == len(meta["output_top_logprobs"]) == count


def test_a_batch_is_told_apart_by_index(http):
    sampling = SAMPLED | {"n": 2, "max_new_tokens": 9}
    ends = [event for event in stream(http, sampling, text=["a", "b"]) if event["meta_info"]["finish_reason"]]
    expected = [reply["text"] for reply in generate(http, sampling, text=["a", "b"])]
    assert sorted((event["index"], event["text"]) for event in ends) == list(enumerate(expected))


def test_no_part_of_a_stop_is_ever_sent(http):
    unstopped = generate(http, SAMPLED, text="go")
    stop_token = next(
        t
        for i, t in enumerate(unstopped["output_ids"])
        if i > 20 and t < 90 and unstopped["output_ids"].index(t) == i
    )
    for stop in ({"stop": unstopped["text"][40:70]}, {"stop_token_ids": [stop_token], "ignore_eos": False}):
        whole = generate(http, SAMPLED | stop, text="go")
        chunks = stream(http, SAMPLED | stop, text="go")
        assert whole["meta_info"]["finish_reason"]["type"] == "stop" and chunks[-1]["text"] == whole["text"]
        assert all(whole["text"].startswith(event["text"]) for event in chunks)


@given(st.text("ab é你😀\n", max_size=30), st.text("ab 你", min_size=1, max_size=4), st.integers(1, 3))
def test_text_grows_by_whole_characters_and_holds_back_only_a_stops_beginning(tiny, text, stop, step):
    detokenizer = Detokenizer(load_tokenizer(tiny()))
    tokens = detokenizer.tokenizer.encode(text).ids
    incremental = IncrementalDetokenizer(detokenizer, [0], True)
    assert all(text.startswith(incremental.update(tokens[:n], False)) for n in range(0, len(tokens), step))
    assert incremental.update(tokens, True) == text
    safe = next(text[:end] for end in range(len(text) + 1) if stop.startswith(text[end:]))
    assert detokenizer.stop_checker((stop,)).trim_partial_stop(text) == safe


def test_a_space_survives_byte_tokens_and_a_skipped_special_one():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    incremental = IncrementalDetokenizer(Detokenizer(tokenizer), [256], True)
    tokens = [257, *"😀".encode(), 257, 256]
    assert [incremental.update(tokens[:count], False) for count in (6, 7)] == ["😀", "😀 a"]


@pytest.mark.parametrize("sampling", [{"max_new_tokens": 5000}, {"top_p": 7}])
def test_a_bad_value_is_an_event_and_a_wrong_type_a_400(http, sampling):
    (refusal,) = stream(http, sampling, text="a")
    assert next(iter(sampling)) in refusal["error"]["message"]
    assert http.post("/generate", json={"text": 5, "stream": True}).status_code == 400


@pytest.mark.parametrize("queued", [False, True])
def test_a_client_that_leaves_ends_its_stream(http, engine, queued):
    before = metrics(http)
    engine.client.pause() if queued else None
    with http.stream("POST", "/generate", json=ENDLESS | {"text": ["a"] * 100}):
        eventually(lambda: metrics(http)["num_queue_reqs" if queued else "num_running_reqs"])
    eventually(lambda: metrics(http)["num_requests_total"] == before["num_requests_total"] + 100, 10)
    engine.client.resume()
    assert metrics(http)["generation_tokens_total"] < before["generation_tokens_total"] + 50_000


def test_a_reload_aborts_a_retracted_request_that_has_streamed(http, engine, tiny):
    version = http.get("/model_info").json()["weight_version"]
    with http.stream("POST", "/generate", json=ENDLESS) as reply:
        lines = filter(None, reply.iter_lines())
        next(lines)
        with engine.client.paused("retract"):
            engine.client.reload(tiny("qwen2", 1))
        *_, last, _ = lines
    engine.client.reload(tiny("qwen2"))
    last = json.loads(last.removeprefix("data: "))
    assert "weights were replaced" in last["meta_info"]["finish_reason"]["message"]
    assert last["meta_info"]["weight_version"] == version
    assert (
        last["output_ids"]
        == generate(http, {"max_new_tokens": len(last["output_ids"])}, text="a")["output_ids"]
    )


def test_a_request_for_no_tokens_has_one_event(http):
    (only,) = events(http.post("/generate", json=ENDLESS | {"sampling_params": {"max_new_tokens": 0}}))
    assert only["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
