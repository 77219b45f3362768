"""Asking servers: protocols, sampling, and what may go wrong in mid-run."""

import hashlib
import json
from itertools import count

import pytest

from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.scorers.number import SglangScorer
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving
from tests.support.services import cli

SERVER_KINDS = pytest.mark.parametrize("is_sglang", [True, False], ids=["sglang", "openai"])


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "RETRY_SECONDS", (0, 0, 0))
    dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 40)))

    def ask(respond, **options):
        task = load_task(
            TaskOptions(**{"dataset": dataset, "num_shots": 0, "fidelity_texts": 0} | options), HubOptions()
        )
        with serving(respond) as url, ModelServer(url + "/v1/") as server:
            return run.evaluate(server, task)

    ask.dataset = dataset
    return ask


@SERVER_KINDS
@pytest.mark.parametrize("protocol", ["completion", "chat"])
def test_counts_and_records(ask, is_sglang, protocol):
    script = Script(lambda n: {"ending": "length"} if n == 39 else knowing(range(30))(n), is_sglang)
    result = ask(script, protocol=protocol)
    assert (result.accuracy, result.correct, result.total, result.invalid, result.truncated) == (
        0.75,
        30,
        40,
        10,
        1,
    )
    assert result.weight_version == ("v1" if is_sglang else None) and result.output_tokens == 80
    sent = [p for b in script.bodies for p in b.get("text") or [b.get("prompt") or json.dumps(b["messages"])]]
    assert {a.prompt_sha256 for a in result.answers} == {hashlib.sha256(p.encode()).hexdigest() for p in sent}


def test_chat_shots_are_turns(ask):
    ask(script := Script(knowing([])), protocol="chat", shots=ask.dataset, num_shots=1, num_questions=1)
    assert [tuple(turn.values()) for turn in script.bodies[0]["messages"]] == [
        ("user", "Question: 0 + 1?\nAnswer:"),
        ("assistant", "It is 1.\n#### 1"),
        ("user", "Question: 1 + 1?\nAnswer:"),
    ]


@pytest.mark.parametrize(
    ("reply", "given", "truncated"),
    [
        ({"text": "<think>\nQuestion: is it 7?</think> It is 1."}, "1", 0),
        ({"text": "<think>It may be 1", "ending": "length"}, None, 1),
        ({"text": "The template opened the tag, and it may be 1", "ending": "length"}, None, 1),
        ({"reasoning_content": "It may be 1", "content": None, "ending": "length"}, None, 1),
        ({"reasoning_content": "#### 7", "content": "1"}, "1", 0),
    ],
)
def test_thinking(ask, reply, given, truncated):
    result = ask(script := Script(lambda _: reply), thinking=True, num_questions=1)
    assert (result.answers[0].given, result.truncated) == (given, truncated)
    assert script.bodies[0]["chat_template_kwargs"]["enable_thinking"] and "stop" not in script.bodies[0]


def test_one_stray_end_of_thinking_changes_no_other_answer_and_is_warned_of(ask):
    def script(first):
        return Script(lambda n: {"text": f"It is {n + 1}", "ending": "length"} if n else first)

    plain = ask(script("1"), protocol="chat")
    stray = ask(script("Hm.</think> 1"), protocol="chat")
    assert plain.correct == stray.correct == 40
    assert not plain.warnings and "--thinking, or else guesses in 39 cut-off" in stray.warnings[0]


@pytest.mark.parametrize("protocol", ["completion", "chat"])
@pytest.mark.parametrize(
    "tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel|>analysis", "<|channel|>final")]
)
def test_thinking_is_left_out_where_its_tags_are_special_tokens(ask, protocol, tags):
    def answer(_):
        body = script.bodies[-1]
        skips = body.get("sampling_params", body).get("skip_special_tokens", True)
        opening, closing, control = ("", "", "") if skips else (*tags, "<|reserved_9|>")
        return f"{opening}#### 7\n{closing}It is 1{control}"

    script = Script(answer)
    assert ask(script, protocol=protocol, num_questions=1).answers[0].given == "1"


def test_every_trial_has_a_seed_of_its_own_that_repeats(ask):
    def seeds(seed):
        result = ask(script := Script(knowing(range(10))), temperature=0.7, trials=3, seed=seed)
        assert (result.total, result.correct, [a.trial for a in result.answers[:4]]) == (
            120,
            30,
            [0, 1, 2, 0],
        )
        return {entry["sampling_seed"] for body in script.bodies for entry in body["sampling_params"]}

    assert len(seeds(1)) == 120 and seeds(1) == seeds(1) and not seeds(1) & seeds(2)


@pytest.mark.parametrize(
    "options", [{"trials": 2}, {"thinking": True, "protocol": "sglang"}, {"temperature": -1}]
)
def test_options_that_cannot_work(options):
    with pytest.raises(UsageError):
        TaskOptions(**options)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("#### -3", 3),
        ("18.00", 0),
        ("2.5", 5),
        ("1.05", None),
        ("#### 1,200 or 7", 7),
        ("2,125", 2125),
        ("", None),
    ],
)
def test_the_sglang_protocol_keeps_that_benchmarks_flaws(text, number):
    assert SglangScorer().read_reply(Problem("", ""), text) == number


@SERVER_KINDS
def test_a_failed_request_is_tried_again_and_never_scored(ask, is_sglang):
    script = Script(knowing(range(40)), is_sglang)
    calls = count()
    failures = [None, (503, {}), (429, {})]

    def flaky(path, body, headers):
        return failures[call] if body and (call := next(calls)) < 3 else script(path, body, headers)

    assert ask(flaky).correct == 40
    with pytest.raises(UnreachableError, match="aborted"):
        ask(Script(lambda n: {"ending": "abort"} if n == 39 else "1", is_sglang))
    for failure, cause in (((500, {"message": "NaN logits"}), "NaN logits"), ((200, {}), "not in the shape")):
        with pytest.raises(NibbleflowError, match=cause):
            ask(lambda path, body, headers, failure=failure: failure if body else script(path, body, headers))


@pytest.mark.parametrize("protocol", ["completion", "chat"])
def test_a_reload_in_mid_run_fails_it(ask, protocol):
    with pytest.raises(NibbleflowError, match="from v1 to v2"):
        ask(Script(lambda n: {"version": "v2"} if n == 39 else "1"), protocol=protocol)
    script = Script(lambda n: setattr(script, "path", "other") or "1")
    with pytest.raises(NibbleflowError, match="from model to other"):
        ask(script, protocol=protocol)


@SERVER_KINDS
def test_a_server_that_cannot_give_fidelity_says_so(ask, is_sglang):
    assert "cannot score a text" in ask(Script(knowing([]), is_sglang), fidelity_texts=2).probe.problem


def test_a_key_is_sent_but_never_shown(ask, monkeypatch):
    script = Script(knowing(range(9)), is_sglang=False)

    def guarded(path, body, headers):
        return script(path, body, headers) if headers["authorization"] == "Bearer s3cret" else (401, {})

    flags = ["--dataset", ask.dataset, "--num-shots", 0, "--fidelity-texts", 0]
    with serving(guarded) as url:
        refusal = cli("eval", url.replace("//", "//me:s3cret@"), *flags, status=1)
        monkeypatch.setenv("NIBBLEFLOW_API_KEY", "s3cret")
        result = cli("eval", url, *flags, "--json")
    assert "HTTP 401" in refusal and result["correct"] == 9 and "s3cret" not in refusal + json.dumps(result)
