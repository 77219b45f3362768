"""Reading questions, and reading answers."""

import json
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.scoring import extract_answer, gold_answer
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import publish_questions, sums, write_jsonl
from tests.support.services import cli

HUB = HubOptions()


def load_questions(dataset, shots, num_shots, num_questions, hub):
    return load_task(
        TaskOptions(dataset=dataset, shots=shots, num_shots=num_shots, num_questions=num_questions), hub
    )


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $29.00.", 29),
        (r"so \boxed{9{,}500} dollars, in 3 days", 9500),
        ("72, in total, so yes.", 72),
        ("#### -3", -3),
        ("#### 2,125", 2125),
        ("The change is \u22127 degrees", -7),
        ("a loss of -$5", -5),
        (r"$1\,234$", 1234),
        (r"\boxed{\textbf{18}}", 18),
        ("**1,250** in all", 1250),
        ("#### **42**", 42),
        ("#### 18\n\nQuestion: And then?\nAnswer: #### 7", 18),
        ("The Question says 5, so 6", 6),
        ("#### Step 1\nso 2.5", Fraction(5, 2)),
        (r"\boxed{\frac{1}{2}}", Fraction(1, 2)),
        ("#### 1. Eggs left\n9 * 2 is \\boxed{18}", 18),
        ("#### 18. That is 9 times 2", 18),
        ("pages 10-12", 12),
        ("<think>maybe 4", None),
        ("<think>maybe 4</think> 5", 5),
        ("no idea", None),
        ("1" * 5000, None),
    ],
)
def test_the_number_that_an_answer_gives(text, number):
    assert extract_answer(text) == number


@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(["#### {}", "#### {:,}", "It is {:,}.", r"\boxed{{{}}} of 7"]),
)
def test_any_integer_is_read_back(number, template):
    assert extract_answer(template.format(number)) == number


@pytest.mark.parametrize("split", ["test", "train"])
def test_every_gsm8k_answer_is_read_as_its_last_line(shared, split):
    path = shared / "gsm8k" / f"{split}.jsonl"
    gold = [int(json.loads(line)["answer"].split("####")[1].replace(",", "")) for line in path.open()]
    task = load_questions(str(path), None, 0, None, HUB)
    assert [problem.answer for problem in task.problems] == gold
    assert [
        task.protocol.given_answer(problem.solution, truncated=False) for problem in task.problems
    ] == gold


def test_gsm8k_and_platinum_come_from_the_hub_with_train_shots(hub, tmp_path):
    publish_questions(hub, "openai/gsm8k", tmp_path / "a", train=sums(100, 9), test=sums(0, 5))
    publish_questions(hub, "madrylab/gsm8k-platinum", tmp_path / "b", test=sums(0, 3))
    task = load_questions("gsm8k", None, 1, 4, HubOptions(revision="the-models-branch"))
    assert (
        task.prompts()[3] == "Question: 100 + 1?\nAnswer: It is 101.\n#### 101\n\nQuestion: 3 + 1?\nAnswer:"
    )
    assert load_questions("gsm8k-platinum", None, 1, None, HUB).prompts() == task.prompts()[:3]
    hub.status = 500
    assert load_questions("gsm8k", None, 1, 4, HubOptions(offline=True)) == task


def test_a_hub_without_the_shots_says_what_to_do(hub, tmp_path):
    assert "--shots FILE" in cli(
        "eval", "owner/model", "--dataset", write_jsonl(tmp_path / "q.jsonl", sums(0, 2)), status=1
    )


def test_shots_are_never_scored(tmp_path):
    path = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 6)))
    assert [problem.answer for problem in load_questions(path, path, 4, None, HUB).problems] == [5, 6]


def test_generated_problems_have_the_answers_that_their_sums_give():
    task = load_questions("word-problems", None, 8, None, HUB)
    assert len(task.problems) > 900 and not {*task.shots} & {*task.problems}
    for problem in task.problems:
        steps = re.findall(r"(\d+ [-+*/] \d+) = (\d+)", problem.solution)
        assert all(eval(left) == int(right) for left, right in steps) and int(steps[-1][1]) == problem.answer
        assert set(re.findall(r"\d+", steps[0][0])) <= set(re.findall(r"\d+", problem.question))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "q.jsonl",
            b'\xef\xbb\xbf{"Question": "A, b?", "answer": 1}\r\n\r\n{"question": "\xc3\xa9", "ANSWER ": 2}',
        ),
        ("q.JSON", b'[{"question": "A, b?", "answer": "1"},\n {"question": "\\u00e9", "answer": 2.0}]'),
        ("q.csv", b'question,answer\n"A, b?",1\n,\n\xc3\xa9,2\n'),
        ("q.csv", b"\xef\xbb\xbfsep=;\r\nID;Question;Answer\r\n1;A, b?;1\r\n2;\xc3\xa9;2;\r\n"),
        ("q.tsv", "question\tanswer\r\nA, b?\t1\r\né\t2\r\n".encode("utf-16")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    problems = load_questions(str(tmp_path / name), None, 0, None, HUB).problems
    assert [(problem.question, problem.answer) for problem in problems] == [("A, b?", 1), ("é", 2)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.jsonl", b'{"question": "a", "answer": 1}\n\n{"question": \n', "line 3: not valid JSON"),
        ("q.jsonl", b'\n{"prompt": "a", "answer": 1}', "line 2: needs a `question`"),
        ("q.jsonl", b'{"question": "a", "answer": "3 or 4"}', "line 1: the answer must be one number"),
        ("q.csv", b"question;answer\na;1,5\n", "line 2: the answer must be one number"),
        ("q.csv", b'question,answer\n"a\nb",1\nc, d,2\n', "line 4: 3 cells"),
        ("q.csv", b"question,answer\n\xe9,1\n", "line 2: not UTF-8"),
        ("q.parquet", b"not parquet", "not a readable Parquet"),
        ("q.jsonl", b"", "no rows"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NibbleflowError, match=cause):
        load_questions(str(tmp_path / name), None, 0, None, HUB)


@pytest.mark.slow
def test_a_real_model_answers_easy_problems(smollm):
    flags = ["--dataset", "word-problems", "--num-shots", 5, "--num-questions", 10, "--max-new-tokens", 40]
    flags += ["--fidelity-texts", 0]
    result = cli("eval", smollm, *flags, "--json")
    assert result["total"] == 10 and result["accuracy"] == result["correct"] / 10 >= 0.2
    assert not any("Question:" in answer["output"] for answer in result["answers"])


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        *[("$1,205.50", 1205.5), ("1.205E+03", 1205), ("\u22123", -3), ("3/4", 0.75), ("18.", 18)],
        *[(cell, None) for cell in ("(3)", "3-", "#DIV/0!", "4,5", "5k", "2 million", "12%")],
    ],
)
def test_a_bare_gold_answer_is_read_whole_or_refused(cell, number):
    assert gold_answer(cell) == number
