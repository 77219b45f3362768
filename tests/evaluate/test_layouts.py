"""Chat rows, system prompts, shots, and the hub's layouts of multiple-choice sets."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import write_jsonl

COLOURS = ["red", "green", "blue"]


def turns(*contents, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    roles = ["user", "assistant"] * len(contents)
    return messages + [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        dataset = write_jsonl(tmp_path / "q.jsonl", rows)
        return load_task(TaskOptions(dataset=str(dataset), **options), HubOptions())

    return load


@pytest.mark.parametrize(
    ("name", "path", "columns"),
    [
        ("mmlu", "cais/mmlu/all", {"subject": "art", "choices": COLOURS, "answer": 1}),
        (
            "mmlu-pro",
            "TIGER-Lab/MMLU-Pro/data",
            {"options": [*COLOURS, "N/A"], "answer": "B", "answer_index": 1},
        ),
        (
            "arc-easy",
            "allenai/ai2_arc/ARC-Easy",
            {"choices": {"text": COLOURS, "label": list("ABC")}, "answerKey": "B"},
        ),
        (
            "arc-challenge",
            "allenai/ai2_arc/ARC-Challenge",
            {"choices": {"text": COLOURS, "label": list("123")}, "answerKey": "2"},
        ),
    ],
)
def test_the_hubs_choice_sets_by_name_and_as_files(hub, tmp_path, name, path, columns):
    repo, _, folder = path.rpartition("/")
    file = tmp_path / "set" / folder / "test-00000-of-00001.parquet"
    file.parent.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"question": "Grass?", **columns}]), file)
    hub.publish(f"datasets/{repo}", tmp_path / "set")
    for dataset in (name, str(file)):
        task = load_task(TaskOptions(dataset=dataset), HubOptions())
        assert task.prompts() == ["Question: Grass?\nA. red\nB. green\nC. blue\nAnswer:"]
        assert task.problems[0].answer == "B"


def test_messages_are_sent_as_they_are_and_a_last_reply_is_the_answer(load):
    parts = [{"type": "text", "text": "2"}, {"type": "text", "text": "+ 3? "}]
    rows = [
        {"messages": turns("Hello", "Hi", "1 + 1?", "2", system="Be brief.")},
        {"messages": turns(parts), "answer": 5},
        {"messages": json.dumps(turns("1 + 1?", "#### 2"))},
    ]
    task = load(rows, system="Count.")
    assert task.describe().endswith("with a system prompt")
    assert task.prompts() == [
        turns("Hello", "Hi", "1 + 1?", system="Be brief."),
        turns("2\n+ 3? ", system="Count."),
        turns("1 + 1?", system="Count."),
    ]
    assert [problem.answer for problem in task.problems] == [2, 5, 2]
    with pytest.raises(
        NibbleflowError, match="line 1: a conversation of several turns needs --protocol chat"
    ):
        load(rows, protocol="completion")


def test_shots_come_from_the_users_file_and_follow_the_system_prompt(load, tmp_path):
    rows = [{"question": "Grass?", "answer": "green", "system": "One word."}]
    shots = str(write_jsonl(tmp_path / "shots.jsonl", [{"question": "Sky?", "answer": "Blue"}]))
    assert load(rows).prompts() == [turns("Grass?", system="One word.")]
    assert load(rows, shots=shots).prompts() == [turns("Sky?", "Blue", "Grass?", system="One word.")]
    assert load(rows, shots=shots, protocol="completion").prompts() == [
        "One word.\n\nQuestion: Sky?\nAnswer: Blue\n\nQuestion: Grass?\nAnswer:"
    ]
    with pytest.raises(NibbleflowError, match="--shots FILE"):
        load(rows, num_shots=1)


def test_a_log_has_no_labels_unless_a_column_may_hold_them(load):
    rows = [{"request_id": n, "created_at": "today", "prompt": f"Story {n}"} for n in range(2)]
    assert load(rows).prompts() == [turns("Story 0"), turns("Story 1")] and not load(rows).has_labels
    bare = load(rows, protocol="completion")
    assert bare.prompts() == ["Story 0", "Story 1"] and not bare.stop_strings
    with pytest.raises(NibbleflowError, match="line 1: has no answer, but has the columns label"):
        load([row | {"label": "sad"} for row in rows])

    logged = [{"messages": turns(f"Story {n}", "Once upon a time there was a fox.")} for n in range(2)]
    with pytest.raises(NibbleflowError, match="--scorer none"):
        load(logged)
    assert load(logged, scorer="none").prompts() == load(rows).prompts()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "Hello"}, "line 2: `messages` must be a list"),
        ({"messages": turns(system="Alone.")}, "line 2: the messages must end with a user's text"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "line 2, message 1: the role must be"),
        ({"messages": turns("Hi", None)}, "line 2, message 2: the content must be a text"),
        ({"messages": turns([{"type": "image_url"}])}, "line 2, message 1: only text"),
        ({"messages": [*turns("Hi"), {"role": "tool", "content": "7"}]}, "line 2, message 2: calls of tools"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(load, row, cause):
    with pytest.raises(NibbleflowError, match=cause):
        load([{"messages": turns("Hi")}, row])


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"option_1": "x", "option_2": "y", "option_3": "z", "answer": 2}, "may count from 0, or from 1"),
        ({"choices": [1, 2, 3, 4], "answer": 2}, "or a choice's text"),
        ({"choices": ["Java", "C", "Go"], "answer": "C"}, "or a choice's text"),
        ({"a": "x", "b": "", "c": "z", "answer": "C"}, "a choice is empty"),
        ({"choices": {"text": COLOURS, "label": list("123")}, "answerKey": "B"}, "not among the labels"),
    ],
)
def test_a_choice_that_could_be_misread_is_refused(load, tmp_path, columns, cause):
    with pytest.raises(NibbleflowError, match=f"line 1: .*{cause}"):
        load([{"question": "Which?", **columns}])
    shots = write_jsonl(tmp_path / "shots.jsonl", [{"question": "Which?", **columns}])
    with pytest.raises(NibbleflowError, match=f"shots.jsonl, line 1: .*{cause}"):
        load([{"question": "Grass?", "choices": COLOURS, "answer": "B"}], shots=str(shots))


def test_indices_that_may_count_from_one_get_a_warning(load):
    rows = [{"question": f"Q{n}", "choices": COLOURS, "answer": n} for n in range(3)]
    assert not load(rows).warnings
    assert "may count from 1" in load(rows[1:]).warnings[0]


def test_questions_behind_long_instructions_are_read_from_their_end(load):
    rows = [{"question": "Be careful. " * 100 + f"Is {colour} warm?", "answer": "no"} for colour in COLOURS]
    assert len({text[:1000] for text in load(rows).texts["questions"]}) == 3


def test_cells_as_pandas_and_request_logs_write_them(load):
    rows = [
        {"prompt": json.dumps(turns("Hi")), "system": float("nan")},
        {
            "messages": turns("Ho"),
            "system": [{"type": "text", "text": "Be brief."}],
            "choices": [{"message": {}}],
        },
    ]
    assert load(rows, scorer="none").prompts() == [turns("Hi"), turns("Ho", system="Be brief.")]
    with pytest.raises(NibbleflowError, match="has the columns label_id"):
        load([{"question": "Hi", "label_id": 3}])
    with pytest.raises(NibbleflowError, match="may be the last message, or the column correct_answer"):
        load([{"messages": turns("Grass?", "blue"), "correct_answer": "green"}])
