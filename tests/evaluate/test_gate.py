"""The statistics against SciPy, published figures and simulation; then the gate, `compare` and the report."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.power import simulate
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import tally
from nibbleflow.evaluate.fidelity import PositionLogprobs, Probe, TextLogprobs
from nibbleflow.evaluate.gate import judge
from nibbleflow.evaluate.options import GateOptions, TaskOptions
from nibbleflow.evaluate.results import CandidateSummary, best_first
from nibbleflow.evaluate.run import evaluate
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.statistics import PairedCounts, exact_p_value, mean_per_token, proportion
from nibbleflow.evaluate.task import load_task
from nibbleflow.options.common import HubOptions
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving
from tests.support.services import cli


@given(st.integers(0, 60), st.integers(0, 60))
def test_intervals_and_tests_are_scipys(right, wrong):
    expected = stats.binomtest(right, right + wrong + 1, alternative="greater")
    assert exact_p_value(right, wrong + 1) == pytest.approx(expected.pvalue)
    estimate = proportion([1] * right + [0] * (wrong + 1))
    wilson = stats.binomtest(right, right + wrong + 1).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(wilson), abs=1e-9)


def test_the_mean_of_equally_long_texts_has_students_interval():
    means = [0.2, 0.3, 0.25, 0.4]
    estimate = mean_per_token([10 * mean for mean in means], [10] * 4, 0.95, 1)
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(stats.ttest_1samp(means, 0).confidence_interval(0.9))
    )


def test_trials_that_always_agree_add_no_certainty():
    scores = [1] * 30 + [0] * 70
    assert proportion(scores, trials=8).high == pytest.approx(proportion(scores).high)
    assert proportion([0.25, 0.375] * 50, trials=8).high < 0.35


@pytest.mark.parametrize("questions", [50, 200, 1319])
@pytest.mark.parametrize("flipped", [0.03, 0.05, 0.1, 0.3])
def test_a_candidate_worse_by_the_margin_passes_at_most_one_time_in_twenty(questions, flipped):
    assert simulate(questions, 0.03, flipped)["pass"] <= 0.05


def test_that_holds_with_trials_too():
    rng = np.random.default_rng(0)
    passes = 0
    for _ in range(2000):
        probabilities = rng.beta(0.5, 0.5, 200)
        drops = (rng.binomial(4, probabilities) - rng.binomial(4, probabilities * 0.94)) / 4
        passes += PairedCounts.from_drops(drops.tolist()).drop(0.95).high <= 0.03
    assert 0.02 < passes / 2000 <= 0.05


def test_the_gate_has_power():
    assert simulate(1319, 0, 0.1)["pass"] > 0.95 and simulate(1319, 0.06, 0.1)["fail"] > 0.95
    assert 0.3 < simulate(200, 0, 0.1)["pass"] < 0.4


@pytest.fixture
def evaluate_script(tmp_path):
    def evaluate_script(answer, questions=400, **options):
        dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, questions)))
        task = load_task(TaskOptions(dataset=dataset, num_shots=0, fidelity_texts=0, **options), HubOptions())
        with (
            serving(Script(answer if callable(answer) else knowing(answer))) as url,
            ModelServer(url) as server,
        ):
            return evaluate(server, task)

    return evaluate_script


def verdict_on(candidate, source, production=None, **options):
    references = {"the source": source} | ({"production": production} if production else {})
    return judge(candidate, references, GateOptions(**options), with_fidelity=False)


@pytest.mark.parametrize(
    ("lost", "gained", "p_value", "outcome"),
    [(22, 18, 0.32, "inconclusive"), (30, 10, 0.001, "inconclusive"), (0, 0, 1, "pass"), (40, 5, 0, "fail")],
)
def test_paired_results(evaluate_script, lost, gained, p_value, outcome):
    verdict = verdict_on(evaluate_script(range(lost, 200 + gained)), evaluate_script(range(200)))
    paired = verdict.comparisons["the source"]
    assert (paired.lost, paired.gained, verdict.outcome) == (lost, gained, outcome)
    assert (
        paired.p_value == pytest.approx(p_value, rel=0.15, abs=1e-4) and verdict.drop == (lost - gained) / 4
    )


def test_inconclusive_says_how_many_more_questions_would_decide(evaluate_script):
    verdict = verdict_on(evaluate_script(range(22, 218)), evaluate_script(range(200)))
    assert f"about {verdict.more_questions} more questions" in verdict.reason
    for more, decided in ((verdict.more_questions, True), (verdict.more_questions - 1, False)):
        assert (
            PairedCounts(*(n * (400 + more) / 400 for n in (400, 22, 18))).drop(0.95).high <= 0.03
        ) == decided
    assert (
        "no number of questions"
        in verdict_on(evaluate_script(range(12, 200)), evaluate_script(range(200))).reason
    )


def test_ten_questions_pasted_twenty_times_are_ten_questions(tmp_path):
    rows = [row | {"question": row["question"] + " " * copy} for copy in range(20) for row in sums(0, 10)]
    dataset = str(write_jsonl(tmp_path / "q.jsonl", rows))
    task = load_task(TaskOptions(dataset=dataset, num_shots=0, fidelity_texts=0), HubOptions())
    with serving(Script(knowing(range(5)))) as url, ModelServer(url) as server:
        evaluation = evaluate(server, task)
    verdict = verdict_on(evaluation, evaluation)
    assert (evaluation.total, verdict.outcome) == (10, "inconclusive")
    assert verdict.warning.count("190 of the 200 rows repeat") == 1

    stored_by_0_3 = evaluation.model_copy(update={"warnings": [], **tally(evaluation.answers * 20)})
    verdict = verdict_on(stored_by_0_3, stored_by_0_3)
    assert verdict.outcome == "inconclusive" and "asked again 190 times" in verdict.warning


def test_compare_marks_a_saved_file_by_todays_scorer_and_advises_the_same_questions(
    evaluate_script, tmp_path
):
    source = evaluate_script(lambda n: rf"\boxed{{{n + 1}\text{{ m}}^2}}", protocol="chat")
    misread = [answer.model_copy(update={"given": "2", "correct": False}) for answer in source.answers[:40]]
    as_0_3_marked_it = source.model_copy(update=tally(misread + source.answers[40:]))
    (tmp_path / "a.json").write_text(as_0_3_marked_it.model_dump_json())
    (tmp_path / "b.json").write_text(evaluate_script(range(40, 400), protocol="chat").model_dump_json())
    printed = cli("compare", tmp_path / "a.json", tmp_path / "b.json", "--fidelity-texts", 0, status=1)
    assert "10.0 points below" in printed
    assert "--dataset q.jsonl --num-shots 0" in printed and "--protocol chat" in printed.splitlines()[-1]


def test_compare_advises_as_many_fidelity_texts_as_saved_files_have(evaluate_script, tmp_path):
    positions = [PositionLogprobs("a", {"a": -0.1, "b": -3.0})] * 2
    readings = [TextLogprobs.from_positions(f"text {number}", positions) for number in range(7)]
    probe = Probe(route="generate", readings={"questions": readings})
    for name, known in (("a", range(200)), ("b", range(22, 218))):
        saved = evaluate_script(known).model_copy(update={"probe": probe})
        (tmp_path / f"{name}.json").write_text(saved.model_dump_json())
    printed = cli("compare", tmp_path / "a.json", tmp_path / "b.json", status=1)
    assert "--fidelity-texts 7" in printed.splitlines()[-1]


def test_production_is_a_reference_too(evaluate_script):
    verdict = verdict_on(
        evaluate_script(range(200)), evaluate_script(range(200)), evaluate_script(range(260))
    )
    assert verdict.outcome == "fail" and "15.0 points below production's" in verdict.reason


def test_truncation(evaluate_script):
    def rambling(first):
        return lambda n: {"text": f"#### {n + 1}", "ending": "length" if n >= first else "stop"}

    outcomes = [
        verdict_on(evaluate_script(rambling(b)), evaluate_script(rambling(a))).outcome
        for a, b in ((390, 385), (390, 300), (9, 9))
    ]
    assert outcomes == ["pass", "fail", "inconclusive"]


def test_what_was_not_measured_is_not_passed(evaluate_script):
    same = evaluate_script(range(3))
    assert judge(same, {"the source": same}, GateOptions()).outcome == "inconclusive"
    assert "no candidate could have failed on accuracy" in verdict_on(same, same).warning


@pytest.mark.parametrize(
    "other", [{"max_new_tokens": 9}, {"protocol": "chat"}, {"temperature": 1}, {"questions": 9}]
)
def test_different_conditions_are_never_compared(evaluate_script, other):
    with pytest.raises(NibbleflowError, match="cannot be compared"):
        verdict_on(evaluate_script([], **{"questions": 8} | other), evaluate_script([], questions=8))


def test_the_best_recipe_is_chosen_by_kl_and_not_by_luck():
    candidates = [
        CandidateSummary(recipe=recipe, version="v", outcome=outcome, accuracy=accuracy, kl=kl)
        for recipe, outcome, accuracy, kl in [
            ("a", "pass", 0.6, 0.05),
            ("b", "inconclusive", 0.5, 0.03),
            ("c", "fail", 0.1, 0.01),
        ]
    ]
    assert [candidate.recipe for candidate in best_first(candidates)] == ["b", "a", "c"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_compare_and_its_report(evaluate_script, tmp_path):
    markup = '</pre><script>alert(1)</script><img src=x onerror="y">{{ title }}'
    a, b, report = (tmp_path / name for name in ("a.json", "b.json", "report.html"))
    a.write_text(evaluate_script(range(200)).model_dump_json(), "utf-16")  # as PowerShell redirects
    b.write_text(evaluate_script(lambda n: markup if n < 60 else knowing(range(200))(n)).model_dump_json())
    assert cli("compare", a, a, "--fidelity-texts", 0, "--json")["verdict"]["outcome"] == "pass"
    assert "INCONCLUSIVE" in cli("compare", a, a, status=1)
    assert "59 lost, 0 gained" in cli("compare", a, b, "--report", report, status=1)
    page = Page(report.read_text())
    assert (
        markup in page.text
        and not {"script", "img", "link"} & page.tags
        and not {"src", "href"} & page.attributes
    )
    assert page.text.index("Fail") < page.text.index("Drop in accuracy") < page.text.index("#### 2")
    b.write_text(json.dumps(json.loads(b.read_text()) | {"correct": 200}))
    assert "do not add up" in cli("compare", a, b, status=1)
