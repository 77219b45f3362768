"""The scorers for text, JSON and users' functions, against tables of awkward replies; and `auto`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.scorers.exact import ExactScorer
from nibbleflow.evaluate.scorers.json_value import JsonScorer
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import write_jsonl

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('aé"\\'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
)


def is_right(scorer, gold, reply):
    return scorer.mark(scorer.with_gold(Problem("?", gold)), reply).correct


def load(tmp_path, answers, **options):
    rows = [{"question": f"Q{number}?", "answer": answer} for number, answer in enumerate(answers)]
    dataset = write_jsonl(tmp_path / "q.jsonl", rows)
    return load_task(TaskOptions(dataset=str(dataset), num_shots=0, **options), HubOptions())


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "New York",
            [
                " new  york\n",
                "New York.",
                "<think>Boston?</think>New York<|im_end|>",
                "New York\nQuestion: And?",
            ],
            ["New York City", "It is New York", "NewYork", "New York?", "<think>New York", ""],
        ),
        ("caf\u00e9", ["cafe\u0301", "CAFÉ"], ["cafe"]),
        ("<PERSON_1> called", ["<PERSON_1> called"], ["called"]),
        ("C++", ["c++"], ["C", "C#"]),
        ("not spam", ["Not spam."], ["spam"]),
        ("1.50", ["1.50"], ["1.5", "150"]),
        (".", ["."], [""]),
    ],
)
def test_exact_text(gold, right, wrong):
    assert [reply for reply in right + wrong if is_right(ExactScorer(), gold, reply)] == right


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            '{"a": 1, "b": [true, null]}',
            [
                '{ "b":[true,null],\n"a":1.0 }',
                'Here [it] is: {"a": 1e0, "b": [true, null]}. Anything else?',
                'Not {this}, but:\n```json\n{"a": 1, "b": [true, null]}\n```',
                '<think>{"a": 2}</think>{"a": 1, "b": [true, null]}',
            ],
            [
                '{"a": true, "b": [true, null]}',
                '{"a": "1", "b": [true, null]}',
                '{"a": 1, "b": [null, true]}',
                '{"a": 1, "b": [true, null], "c": 0}',
                '{"a": 2, "a": 1, "b": [true, null]}',
                "{'a': 1, 'b': [True, None]}",
                '[{"a": 1, "b": [true, null]}]',
                '{"cut": {"a": 1, "b": [true, null]}',
                "[" * 100_000,
            ],
        ),
        ("[10000000000000001]", ["[1.0000000000000001e16]"], ["[1e16]", "[NaN]", "[1e999999999]"]),
        (
            '["é", 0, 100]',
            ['["\\u00e9", -0.0, 1e2]'],
            ['["É", 0, 100]', '["\\ud800", 0, 100]', '["é", 0, 1]'],
        ),
        ("true", [" true\n"], ["1", "true or false", "True"]),
    ],
)
def test_json_equality(gold, right, wrong):
    assert [reply for reply in right + wrong if is_right(JsonScorer(), gold, reply)] == right


@given(JSON_VALUES)
def test_a_json_value_equals_itself_however_it_is_written_and_not_its_wrapping(value):
    reply = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
    assert is_right(JsonScorer(), json.dumps(value), reply)
    assert not is_right(JsonScorer(), json.dumps(value), f"[{reply}]")


@pytest.mark.parametrize(
    ("answers", "scorer", "protocol"),
    [
        ([1, "2.5", "So it is\n#### 3"], "number", "completion"),
        (["billing", "Not spam", True], "exact", "chat"),
        ([{"a": 1}, "[1, 2]"], "json", "chat"),
    ],
)
def test_auto_takes_the_scorer_that_is_evident(tmp_path, answers, scorer, protocol):
    task = load(tmp_path, answers)
    assert (task.scorer.name, task.protocol.name) == (scorer, protocol)
    assert task.describe().endswith(f"scorer {scorer}")


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([1, 2, "N/A"], "line 3: the answer must be one number"),
        (["yes", "no", "Only on Sundays, and then rarely"], "line 3: .* Give --scorer exact"),
        (["red", "blue", "7"], "line 3: .* Give --scorer exact"),
        (["A", "c"], "line 1: the answers are letters.* --scorer choice"),
        (['{"a": 1}', "{'a': 1}"], "line 2: the answer is not valid JSON"),
        (["yes", float("nan")], "line 2: needs an `answer`"),
        (["yes", " "], "line 2: needs an `answer`"),
        (["", None], "line 1: has no answer.* --scorer none"),
    ],
)
def test_auto_refuses_where_there_is_doubt(tmp_path, answers, cause):
    with pytest.raises(NibbleflowError, match=cause):
        load(tmp_path, answers)


def test_a_users_function_gets_the_reply_and_the_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "own_scorer.py"
    source.write_text("def contains(reply, row):\n    return row['answer'] in reply\n")
    task = load(tmp_path, ["red"], scorer="own_scorer:contains")
    marks = [task.scorer.mark(task.problems[0], reply) for reply in ("It is red", "<think>red</think>blue")]
    assert marks == [("It is red", True), ("blue", False)] and not task.warnings
    assert load(tmp_path, ["red"], scorer=f"{source}:contains").conditions == task.conditions

    source.write_text("def contains(reply, row):\n    return False\n")
    changed = load(tmp_path, ["red"], scorer="own_scorer:contains")
    assert changed.conditions != task.conditions
    assert "marks the first row's own answer as wrong" in changed.warnings[0]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def score(reply, row): return 0.5", "line 1: .* must return True or False, not 0.5"),
        ("def score(reply, row): pass", "must return True or False, not None"),
        ("def score(reply, row): return row['gold']", "line 1: .* raised KeyError: 'gold'"),
        ("def score(reply): return True", "raised TypeError"),
        ("def other(reply, row): return True", "has no function called score"),
        ("def score(", "cannot be imported .*SyntaxError"),
    ],
)
def test_a_faulty_function_is_refused_before_any_model_runs(tmp_path, code, cause):
    (tmp_path / "faulty_scorer.py").write_text(code)
    with pytest.raises(NibbleflowError, match=cause):
        load(tmp_path, ["red"], scorer=f"{tmp_path}/faulty_scorer.py:score")


def test_a_scorer_that_does_not_exist_is_a_usage_error():
    with pytest.raises(UsageError, match="scorer must be one of auto, number"):
        TaskOptions(scorer="exakt")
