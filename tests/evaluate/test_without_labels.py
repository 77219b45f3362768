"""The gate on prompts that have no right answers."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from nibbleflow.evaluate.advice import more_evidence
from nibbleflow.evaluate.evaluation import Answer
from nibbleflow.evaluate.fidelity import REPLIES
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions, TaskOptions
from nibbleflow.evaluate.reply_changes import is_repeating
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.task import OTHER_TEXT, load_task
from nibbleflow.options.common import HubOptions
from tests.support.engine import ONE_SERVER
from tests.support.models import END, reference_logprobs, reference_model
from tests.support.questions import write_jsonl
from tests.support.scripted import Script, serving

PROSE = OTHER_TEXT.read_text()


def prompts(folder, count):
    return str(write_jsonl(folder / "log.jsonl", [{"prompt": f"{n} + 1?"} for n in range(count)]))


@pytest.mark.parametrize(
    ("output", "repeats"),
    [
        ("", False),
        (PROSE[:3000], False),
        ("".join(f"{n}. Item number {n * n} is here.\n" for n in range(40)), False),
        (PROSE[:3000] + "I am sorry about that. " * 20, True),
        ("好的，" * 40, True),  # noqa: RUF001
    ],
    ids=["empty", "prose", "list", "late loop", "no spaces"],
)
def test_a_reply_that_repeats_itself(output, repeats):
    answer = Answer(question="", expected=None, given=None, correct=False, truncated=False, output=output)
    assert is_repeating(answer) == repeats


@pytest.mark.parametrize(
    ("reply", "not_passed"),
    [
        (lambda n: PROSE[n : n + 190], {}),
        (lambda n: PROSE[:100], {"length": "fail"}),
        (lambda n: PROSE[:300], {"length": "fail"}),
        (lambda n: {"text": PROSE[:200], "ending": "stop" if n % 5 else "length"}, {"cut-offs": "fail"}),
        (lambda n: PROSE[:200] if n % 5 else "la " * 66, {"repetition": "fail"}),
        (lambda n: PROSE[:200] if n % 15 else "la " * 66, {"repetition": "inconclusive"}),
    ],
    ids=["other words", "shorter", "longer", "runaways", "loops", "a few loops"],
)
def test_each_change_in_the_replies_has_its_check(tmp_path, reply, not_passed):
    task = load_task(TaskOptions(dataset=prompts(tmp_path, 100), protocol="completion"), HubOptions())
    sides = []
    for script in (lambda n: PROSE[:200], reply):
        with serving(Script(script)) as url, ModelServer(url) as server:
            sides.append(evaluate(server, task.without_fidelity()))
    verdict = judge(sides[1], {"the source": sides[0]}, GateOptions(), with_fidelity=False)
    assert {check.name: check.outcome for check in verdict.checks if check.outcome != "pass"} == not_passed
    assert verdict.drop is None and sides[1].accuracy is None
    # Without KL nothing is proved, whatever the replies look like.
    assert judge(sides[1], {"the source": sides[0]}, GateOptions()).outcome != "pass"


@ONE_SERVER
@pytest.mark.parametrize("route", ["generate", "openai"])
def test_a_reply_is_read_after_its_chat_as_transformers_reads_it(engine, http, tiny, tmp_path, route):
    options = TaskOptions(dataset=prompts(tmp_path, 3), system="Add.", max_new_tokens=4, fidelity_texts=2)
    task = load_task(options, HubOptions())

    def only_openai(path, body, _):
        if not path.startswith(("/v1/", "/tokenize")):
            return 404, {}
        reply = http.request("POST" if body else "GET", path, json=body)
        return reply.status_code, reply.json()

    with serving(only_openai) as url, ModelServer(url if route == "openai" else engine.url) as server:
        source = evaluate(server, task)
        own_reading = evaluate(server, task.reading_replies_of(source))
        source.answers[0].output = "Seven, é."
        candidate = evaluate(server, task.reading_replies_of(source))

    tokenizer = AutoTokenizer.from_pretrained(tiny("qwen2"))
    prompt = tokenizer.apply_chat_template(task.prompts()[0], add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode("Seven, é.", add_special_tokens=False)
    logprobs = reference_logprobs(reference_model(tiny("qwen2")), [*prompt, *reply, END])
    expected = logprobs[len(prompt) - 1 : len(prompt) + len(reply)].topk(1).values
    assert candidate.probe.route == route
    first, _ = candidate.probe.readings[REPLIES]
    np.testing.assert_allclose(first.entries()["logprob"][:, :1], expected, atol=2e-3)

    source.answers[0].output = own_reading.answers[0].output
    too_few = judge(own_reading, {"the source": source}, GateOptions())
    assert too_few.outcome == "inconclusive" and "too few prompts" in too_few.reason
    assert more_evidence(too_few, own_reading, options, None).changes == {"dataset": "FILE"}
    lenient = GateOptions(max_truncated=100, max_repeating=100, min_agreement=100)
    verdict = judge(own_reading, {"the source": source}, lenient)
    assert (
        verdict.outcome == "pass" and "top token is the source's at 100.0% of the replies" in verdict.reason
    )

    unrelated = judge(candidate, {"the source": source}, GateOptions())
    assert unrelated.outcome == "inconclusive" and "each read its own replies" in unrelated.reason
    assert "same replies" in more_evidence(unrelated, candidate, options, None).reason
    canary_task = task.reading_replies_of(source)
    assert own_reading.restrict_to_task(canary_task) and not candidate.restrict_to_task(canary_task)


@ONE_SERVER
@pytest.mark.parametrize(
    "body", [{}, {"prompt": "a", "messages": [{"role": "user"}]}, {"prompt": "a" * 2000}]
)
def test_tokenize_refuses_what_it_cannot_give(http, body):
    assert http.post("/tokenize", json=body).status_code == 400
