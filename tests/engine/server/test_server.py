"""The HTTP contract, against a real server process."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.client.launch import EngineProcess
from nibbleflow.engine.server.detokenizer import Detokenizer
from nibbleflow.errors import NibbleflowError
from tests.support.engine import GREEDY, ONE_SERVER, generate
from tests.support.models import (
    END,
    copy_of,
    editing_json,
    editing_tensors,
    reference_logprobs,
    reference_model,
)
from tests.support.services import answers, cli, eventually, free_port, gone, running

pytestmark = ONE_SERVER


def test_model_info_states_the_path_taken(http, tiny):
    info = http.get("/get_model_info").json()
    assert (info["model_path"], info["architectures"]) == (str(tiny("qwen2")), ["Qwen2ForCausalLM"])
    assert (info["execution"]["device"], info["execution"]["weights"]) == ("cpu", "fp32")


def test_text_token_ids_and_batches_agree(http, tiny):
    tokenizer, texts = load_tokenizer(tiny("qwen2")), ["Hello", "Zwölf Boxkämpfer"]
    alone = [
        generate(http, {"max_new_tokens": count}, text=text)
        for text, count in zip(texts, (3, 9), strict=True)
    ]
    batch = generate(
        http,
        input_ids=[tokenizer.encode(text).ids for text in texts],
        sampling_params=[GREEDY | {"max_new_tokens": count} for count in (3, 9)],
        rid=["first", "second"],
    )
    assert [reply["output_ids"] for reply in batch] == [reply["output_ids"] for reply in alone]
    assert batch[1]["text"] == tokenizer.decode(batch[1]["output_ids"])
    meta = batch[0]["meta_info"]
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("first", 5, 3)
    assert meta["finish_reason"] == {"type": "length", "length": 3}
    assert meta["weight_version"] == http.get("/get_model_info").json()["weight_version"]


def test_several_samples_are_a_flat_list_and_follow_the_seed(http):
    sampling = {"temperature": 1, "n": 3, "sampling_seed": -5, "max_new_tokens": 8}
    first, second = (
        [tuple(r["output_ids"]) for r in generate(http, sampling, text=["a", "b"])] for _ in range(2)
    )
    assert first == second and len(set(first)) == 6


def test_a_stop_string_trims_the_text_and_keeps_the_tokens(http):
    sampling = {"temperature": 1, "sampling_seed": 1, "max_new_tokens": 300}
    unstopped = generate(http, sampling, text="go")
    at = next(
        i
        for i in range(10, 280)
        if unstopped["text"][i : i + 3].isascii()
        and unstopped["text"].find(unstopped["text"][i : i + 3]) == i
    )
    stop = unstopped["text"][at : at + 3]
    trimmed = generate(http, sampling | {"stop": ["never said", stop]}, text="go", return_logprob=True)
    assert trimmed["text"] == unstopped["text"][:at]
    assert trimmed["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    assert [token for _, token, _ in trimmed["meta_info"]["output_token_logprobs"]] == trimmed["output_ids"]
    untrimmed = generate(http, sampling | {"stop": stop, "no_stop_trim": True}, text="go")
    assert (untrimmed["text"], untrimmed["output_ids"]) == (
        unstopped["text"][: at + 3],
        trimmed["output_ids"],
    )


@given(st.text("ab é你\n", min_size=1, max_size=30), st.text("ab é你\n", min_size=1, max_size=3))
def test_a_stop_is_found_at_the_token_that_completes_it(tiny, text, stop):
    tokenizer = load_tokenizer(tiny())
    tokens, checker = tokenizer.encode(text).ids, Detokenizer(tokenizer).stop_checker((stop,))
    stop_length = next(
        (n for n in range(1, len(tokens) + 1) if checker.find_completed_stop([0], tokens[:n])), None
    )
    assert stop_length == (len(text[: text.find(stop) + len(stop)].encode()) if stop in text else None)


def test_a_leading_space_survives_sentencepiece_decoding():
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1}, "▁Hello"))
    tokenizer.decoder = decoders.Metaspace()
    assert Detokenizer(tokenizer).continuation([0], [1], True) == " world"


@pytest.mark.parametrize("before", ["a😀", "a猫狗", "猫狗鸟鱼é"])
def test_text_and_stops_survive_byte_fallback(before):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    detokenizer, ids = Detokenizer(tokenizer), lambda text: tokenizer.encode(text).ids
    assert detokenizer.continuation(ids(before), ids("\n鸟a"), True) == "\n鸟a"
    assert detokenizer.continuation(ids("a"), ids(before + "猫")[:-1], True).rstrip("\ufffd") == before
    for stop in ("\n", "鸟", "\n\n"):
        assert (
            detokenizer.stop_checker((stop,)).find_completed_stop(
                ids("a"), ids("😀😀" + before.replace("鸟", "") + stop)
            )
            == stop
        )


def test_the_smallest_top_p_is_greedy(http):
    sampled = generate(http, {"temperature": 1, "top_p": 1e-50, "max_new_tokens": 5}, text="a")
    assert sampled["text"] == generate(http, {"max_new_tokens": 5}, text="a")["text"]


def test_log_probabilities(http, tiny):
    prompt = list(range(40, 80))
    generate(http, {"max_new_tokens": 0}, input_ids=prompt)  # a cached prefix must not hide any of them
    options = {
        "return_logprob": True,
        "logprob_start_len": 18,
        "top_logprobs_num": 3,
        "token_ids_logprob": [7, 9],
    }
    reply = generate(http, {"max_new_tokens": 4, "temperature": 0.5, "top_k": 2}, input_ids=prompt, **options)
    meta, tokens = reply["meta_info"], prompt + reply["output_ids"]
    rows = reference_logprobs(reference_model(tiny("qwen2")), tokens)
    rows[39:] = (rows[39:] / 0.5).log_softmax(-1)
    chosen, top, picked = (
        meta[f"input_{kind}_logprobs"] + meta[f"output_{kind}_logprobs"]
        for kind in ("token", "top", "token_ids")
    )
    assert (chosen[0], top[0], picked[0], meta["cached_tokens"]) == ([None, 58, None], None, None, 16)
    assert len(chosen) == len(top) == len(picked) == 26
    for i, row in enumerate(rows[18:-1], 1):
        assert [token for _, token, _ in [chosen[i], *top[i], *picked[i]]] == [
            tokens[18 + i],
            *row.topk(3).indices.tolist(),
            7,
            9,
        ]
        for logprob, token, _ in [chosen[i], *top[i], *picked[i]]:
            assert logprob == pytest.approx(float(row[token]), abs=1e-4)


def test_log_probabilities_before_temperature(http, tiny):
    sampling, prompt = {"temperature": 0.3, "max_new_tokens": 1}, [5, 6, 7]
    reply = generate(http, sampling, input_ids=prompt, return_logprob=True, return_original_logprob=True)
    ((logprob, token, _),) = reply["meta_info"]["output_token_logprobs"]
    assert logprob == pytest.approx(
        float(reference_logprobs(reference_model(tiny("qwen2")), prompt)[-1, token]), abs=1e-4
    )


def test_logit_bias_and_min_new_tokens(http):
    sampling = {"logit_bias": {str(END): 100}, "ignore_eos": False, "repetition_penalty": 1.1}
    for min_new_tokens in (0, 5):
        tokens = generate(http, sampling | {"min_new_tokens": min_new_tokens}, text="a")["output_ids"]
        assert tokens.index(END) == min_new_tokens == len(tokens) - 1
    banned = generate(
        http, sampling | {"min_new_tokens": 1}, text="a", return_logprob=True, token_ids_logprob=[END]
    )
    assert banned["meta_info"]["output_token_ids_logprobs"][0][0][0] < -1e9


def test_what_sglang_clients_send_at_neutral_values_is_accepted(http):
    sampling = {
        "min_new_tokens": 0,
        "n": 1,
        "stop": None,
        "stop_token_ids": [],
        "stop_regex": [],
        "top_p": 1,
        "top_k": -1,
    }
    sampling |= {
        "frequency_penalty": 0.0,
        "regex": None,
        "spaces_between_special_tokens": True,
        "max_new_tokens": 0,
    }
    reply = generate(http, sampling, text="a", image_data=None, lora_path=None, stream=False, anything_else=1)
    assert (reply["text"], reply["output_ids"]) == ("", [])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either text or input_ids"),
        ({"text": "a", "input_ids": [1]}, "either text or input_ids"),
        ({"text": ["a", ""]}, "empty"),
        ({"text": 5}, "text"),
        ({"text": "\ud800"}, "text"),
        ({"text": "a" * 100_000}, "longer than the context"),
        ({"input_ids": [260]}, "outside the vocabulary"),
        ({"input_ids": [[1], [-1]]}, "outside the vocabulary"),
        ({"input_ids": [1, 2.5]}, "input_ids"),
        ({"input_ids": [1], "logprob_start_len": 2}, "logprob_start_len"),
        ({"text": "a", "sampling_params": {"max_new_tokens": 1024}}, "context length of 1024"),
        ({"text": "a", "sampling_params": {"temperature": -1}}, "sampling_params.temperature"),
        ({"text": "a", "sampling_params": {"temperature": float("nan")}}, "sampling_params.temperature"),
        ({"text": "a", "sampling_params": {"top_k": 0}}, "top_k"),
        ({"text": "a", "sampling_params": {"temprature": 1}}, "temprature: unknown parameter"),
        ({"text": "a", "sampling_params": {"regex": "a+"}}, "regex is not supported"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
        ({"text": ["a"] * 5, "sampling_params": {"n": 8000}}, "at most 8192"),
        ({"text": "a", "lora_path": "adapter"}, "lora_path is not supported"),
        ({"text": "a", "sampling_params": {"min_new_tokens": 129}}, "min_new_tokens is 129"),
        ({"text": "a", "sampling_params": {"logit_bias": {"260": 1}}}, "logit_bias has a token outside"),
        ({"text": ["a", "b"], "top_logprobs_num": [1, 999]}, "top_logprobs_num.1: Input should be less"),
        ({"text": ["a"] * 8193}, "at most 8192"),
        ([1], "body"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(http, body, cause):
    reply = http.post("/generate", content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_many_clients_at_once(http):
    prompts = [f"{'shared ' * 20}{number % 5}" for number in range(120)]
    with ThreadPoolExecutor(60) as pool:
        outputs = list(
            pool.map(lambda text: generate(http, {"max_new_tokens": 8}, text=text)["output_ids"], prompts)
        )
    assert outputs == outputs[:5] * 24


def test_a_client_that_leaves_frees_the_engine(http, engine):
    body = json.dumps({"text": "a", "sampling_params": GREEDY | {"max_new_tokens": 1000, "n": 8000}})
    with socket.create_connection(("127.0.0.1", httpx.URL(engine.url).port)) as connection:
        head = "POST /generate HTTP/1.1\r\nHost: x\r\nContent-Type: application/json"
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: http.get("/flush_cache").status_code == 400)
    eventually(lambda: http.post("/flush_cache").text.startswith("Cache flushed."), 20)


@pytest.mark.parametrize("wait", ["", ".wait_until_ready()"], ids=["starting", "serving"])
def test_an_engine_cannot_outlive_its_parent(tiny, wait):
    script = f"""
import pathlib, sys, time
from nibbleflow.client.launch import EngineProcess
engine = EngineProcess(pathlib.Path(sys.argv[1]), "cpu"); engine{wait}
print(flush=True); time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", script, tiny()], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = eventually(
            lambda: len(processes := psutil.Process(parent.pid).children(True)) >= 2 and processes
        )
        parent.kill()
    eventually(lambda: gone(children), 10)


def test_the_server_ends_when_its_worker_dies(tiny, tmp_path):
    port, key = free_port(), {"Authorization": "Bearer sesame"}
    command = [
        sys.executable,
        "-m",
        "nibbleflow",
        "serve",
        "--model",
        tiny(),
        "--port",
        str(port),
        "--device",
        "cpu",
    ]
    with running(
        [*command, "--health-timeout=1"], tmp_path / "log", NIBBLEFLOW_ADMIN_API_KEY="sesame"
    ) as server:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
        statuses = [
            httpx.post(f"http://127.0.0.1:{port}/flush_cache", headers=h).status_code for h in ({}, key)
        ]
        assert statuses == [401, 200]
        assert "Try another --port" in cli("serve", "--model", tiny(), "--port", port, status=1)
        (worker := psutil.Process(server.pid).children()[0]).suspend()
        assert "silent for" in httpx.get(f"http://127.0.0.1:{port}/health_generate", timeout=20).text
        assert not answers(f"http://127.0.0.1:{port}/health")
        worker.kill()
        assert server.wait(20) == 1
    assert "worker process died" in (tmp_path / "log").read_text()


def test_a_model_that_cannot_be_served_ends_with_its_cause(tiny, tmp_path):
    with editing_tensors(folder := copy_of(tiny(), tmp_path / "model")) as tensors:
        del tensors["model.norm.weight"]
    with (
        EngineProcess(folder, "cpu") as engine,
        pytest.raises(NibbleflowError, match=r"norm.weight: missing"),
    ):
        engine.wait_until_ready()
    with editing_json(folder / "config.json") as config:
        config.update(model_type="gemma", architectures=["GemmaForCausalLM"])
    assert "GemmaForCausalLM" in cli("serve", "--model-path", folder, "--port", 0, status=1)
