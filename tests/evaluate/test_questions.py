"""Reading questions, and reading answers."""

import json
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import TaskOptions
from nibbleflow.evaluate.scorers.number import extract_answer, gold_answer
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
        (r"\boxed{2\frac{1}{2}}", 2.5),
        ("#### 2 1/2", 2.5),
        ("It takes -2½ hours", -2.5),
        (r"\boxed{-\dfrac34}", -0.75),
        (r"\boxed{\frac{1.5}{2}}", 0.75),
        (r"\boxed{36\text{ m}^2}", 36),
        *[(f"The area is 36 {unit}.", 36) for unit in ("m^2", "cm^{2}", "m²", "km2", r"\mathrm{ft}^3")],
        ("36 kg of CO_2", 36),
        (r"\boxed{90^\circ} for each of the 4 corners", 90),
        ("答案是-5", -5),
        *[
            (f"#### {heading}\nSo \\boxed{{12}}", 12)
            for heading in ("1: Find the cost", "1st day", "1. $5 items")
        ],
        ("#### 1 000 000", 1000000),
        ("Rs 1,00,000", 100000),
        ("#### 2.5e6", 2500000),
        (r"\boxed{2.5 \times 10^{-2}}", Fraction(1, 40)),
        (r"\boxed{2^{10}}", 1024),
        ("It is 0,125", 0.125),
        (r"\boxed{x = 5 + 3 = 8}", 8),
        ("#### 9 * 2 = 18", 18),
        *[
            (form.format(expression), None)
            for form in (r"First 3. \boxed{{{}}}", "#### {}")
            for expression in (r"2\sqrt{3}", r"3\pi", "5 + 3", "3:30", "1,5", "0^-1", "2^{1/2}")
        ],
        (r"\boxed{\frac{\sqrt{3}}{2}}", None),
        (r"So it is $2\sqrt{3}$.", None),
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


@given(
    st.text(alphabet="0123456789 ,./^e-{}#\\\n½²=" + "frac boxed", max_size=30),
    st.sampled_from(["", "#### "]),
)
def test_no_text_makes_the_scorer_fail_and_a_gold_answer_is_what_a_reply_would_give(text, marker):
    given_answer = extract_answer(marker + text)
    assert gold_answer(marker + text) in (None, given_answer) or text.count("####")


@pytest.mark.parametrize("split", ["test", "train"])
def test_every_gsm8k_answer_is_read_as_its_last_line(shared, split):
    path = shared / "gsm8k" / f"{split}.jsonl"
    gold = [int(json.loads(line)["answer"].split("####")[1].replace(",", "")) for line in path.open()]
    task = load_questions(str(path), None, 0, None, HUB)
    assert [problem.answer for problem in task.problems] == gold
    assert all(task.scorer.mark(problem, problem.solution).correct for problem in task.problems)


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
        ("q.jsonl", b'\n{"text": "a", "answer": 1}', "line 2: needs a `question`"),
        ("q.csv", b"message,section\na,1\n", "rename them to `question` and `answer`"),
        ("q.jsonl", b'{"question": "a", "answer": "3 or 4"}', "line 1: the answer must be one number"),
        ("q.csv", b"question;answer\na;1,5\n", "line 2: the answer must be one number"),
        ("q.csv", b'question,answer\n"a\nb",1\nc, d,2\n', "line 4: 3 cells"),
        ("q.csv", b"question,answer\n\xe9,1\n", "line 2: not UTF-8"),
        ("q.parquet", b"not parquet", "not a readable Parquet"),
        ("q.jsonl", b"", "no rows"),
        ("q.csv", b"question,answer\na b,1\nA  b,2\n", "line 3: the answer is 2, but .* is 1 in .*line 2"),
        ("q.jsonl", b'{"question": "a", "choices": [3, 4], "answer": 4}', "an index from 0 to 1; it is '4'"),
        ("q.csv", b"question,choices,answer\na,x or y,0\n", "line 2: the choices must be a list"),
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
        *[("#### 1 000 000", 1e6), ("#### 2.5e6", 2.5e6), ("#### 2 1/2", 2.5), (r"\boxed{36\text{m}^2}", 36)],
        *[
            ("#### $18 a day", 18),
            ("#### 50%", 50),
            ("#### 1. Cost\n5\n#### 2. Add\nSo \\boxed{12}", 12),
            (r"#### \boxed{7}", 7),
            ("1e-07", Fraction(1, 10**7)),
        ],
        *[(cell, None) for cell in (r"\boxed{2\sqrt{3}}", "0,125", "#### 0,125", "#### 1.234,5", "#### 1,5")],
        *[
            (f"#### {cell}", None)
            for cell in ("3 or 4", "(3)", "2 million", "5k", "2x", "5!", "3:30", "<5", "")
        ],
    ],
)
def test_a_gold_answer_is_read_whole_or_refused(cell, number):
    assert gold_answer(cell) == number
