"""Multiple-choice questions."""

import pytest

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.scorers.choice import extract_choice
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import write_jsonl
from tests.support.scripted import Script, serving
from tests.support.services import cli

CITIES = ["Paris", "Rome", "A village", "Oslo"]
PROMPT = "Question: Where?\nA. Paris\nB. Rome\nC. A village\nD. Oslo\nAnswer:"


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *[(reply, "B") for reply in (" B", "B. Rome", "(B)", "**B**\nA is wrong", "Rome.", "#### B")],
        *[(reply, "B") for reply in (r"Not A. \boxed{\text{B}}", r"\boxed{Rome}", "The answer is (B).")],
        ("Option A is wrong, so the correct option is B", "B"),
        ("<think>The answer is A</think>Answer: B", "B"),
        (" B\n\nQuestion: And?\nAnswer: C", "B"),
        ("A village", "C"),
        ("The answer is A because it is a capital", "A"),
        ("B. Rome\n\nAnswer A is wrong. Answer C is wrong too.", "B"),
        *[(reply, None) for reply in ("A city, I think", "I cannot say", "E", "1", "Both", "<think>B")],
    ],
)
def test_the_choice_that_a_reply_gives(reply, letter):
    assert extract_choice(reply, CITIES) == letter


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", '{"question": "Where?", "choices": ["Paris", "Rome", "A village", "Oslo"], "answer": 1}'),
        (
            "q.jsonl",
            '{"question": "Where?", "options": ["Paris", "Rome", "A village", "Oslo"], "answer": "B"}',
        ),
        ("q.csv", "question,choices,answer\nWhere?,\"['Paris', 'Rome', 'A village', 'Oslo']\",Rome"),
        ("q.csv", "question,A,B,C,D,E,answer\nWhere?,Paris,Rome,A village,Oslo,,1"),
        ("q.csv", "question,option_1,option_2,option_3,option_4,answer\nWhere?,Paris,Rome,A village,Oslo,b"),
    ],
)
def test_choices_are_shown_however_they_are_stored(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    task = load_task(TaskOptions(dataset=str(tmp_path / name)), HubOptions())
    assert task.prompts() == [PROMPT] and task.problems[0].answer == "B"
    with pytest.raises(NibbleflowError, match="--shots FILE"):
        load_task(TaskOptions(dataset=str(tmp_path / name), num_shots=2), HubOptions())


def test_a_server_is_scored_on_its_letters_and_not_on_the_index(tmp_path):
    rows = [{"question": f"{n} + 1?", "choices": CITIES, "answer": n % 4, "passage": "Hm."} for n in range(8)]
    with serving(Script(lambda n: f" {'ABCD'[n]}" if n < 4 else f" {n % 4}")) as url:
        dataset = write_jsonl(tmp_path / "q.jsonl", rows)
        result = cli("eval", url, "--dataset", dataset, "--fidelity-texts", 0, "--json")
    assert [answer["correct"] for answer in result["answers"]] == [True] * 4 + [False] * 4
    assert "`passage` is not shown" in result["warnings"][0]
