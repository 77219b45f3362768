"""The sequential design against SciPy and simulation, and which questions make a reserve."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.power import GSM8K_RESERVE, simulate
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.options import ReserveOptions
from nibbleflow.evaluate.reserve import GSM8K_TRAIN_NAME, load_reserve
from nibbleflow.evaluate.sequential import plan_looks
from nibbleflow.evaluate.task import HELD_OUT_TEXT, OTHER_TEXT, load_task
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibration import BUILT_IN
from tests.support.questions import publish_questions, sums, write_jsonl


@pytest.mark.parametrize(
    ("questions", "reserve"), [(1319, GSM8K_RESERVE), (100, 1), (200, 300), (10, 100_000)]
)
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_all_looks_together_have_the_confidence(questions, reserve, confidence):
    looks = plan_looks(questions, reserve, confidence)
    sizes = np.array([look.questions for look in looks])
    correlation = np.sqrt(np.minimum.outer(sizes, sizes) / np.maximum.outer(sizes, sizes))
    normal = stats.multivariate_normal(cov=correlation, seed=0, abseps=1e-6, releps=1e-6)
    false_passes = 1 - normal.cdf(stats.norm.ppf([look.confidence for look in looks]))
    assert false_passes == pytest.approx(1 - confidence, rel=0.01)
    assert (sizes[0], sizes[-1]) == (questions, questions + reserve)


@pytest.mark.parametrize("flipped", [0.03, 0.08, 1 / 6, 0.3])
def test_a_candidate_worse_by_the_margin_passes_at_most_one_time_in_twenty(flipped):
    assert simulate(1319, 0.03, flipped, GSM8K_RESERVE, runs=6000)["pass"] <= 0.05


def test_the_reserve_proves_what_the_test_split_alone_cannot():
    assert simulate(1319, 0.014, 1 / 6, runs=2000)["pass"] < 0.5
    assert simulate(1319, 0.014, 1 / 6, GSM8K_RESERVE, runs=6000)["pass"] >= 0.9


def reserve_for(is_on_gpu=True, calibration=(), **values):
    options = ReserveOptions(**values)
    return load_reserve(options, load_task(options, HubOptions()), HubOptions(), 0.95, calibration, is_on_gpu)


def test_gsm8ks_reserve_is_its_train_split_less_shots_and_calibration_text(hub, tmp_path):
    publish_questions(hub, "openai/gsm8k", tmp_path / "a", train=sums(104, 60), test=sums(100, 5))
    reserve = reserve_for(num_shots=3, calibration=["Question:  150 + 1? Answer: 151"])
    numbers = [problem.answer - 1 for task in reserve.tasks for problem in task.problems]
    assert sorted(numbers) == [n for n in range(107, 164) if n != 150] != numbers
    assert [look.questions for look in reserve.looks] == [4, 15, 60]
    assert [len(task.problems) for task in reserve.tasks] == [11, 45] and len(reserve.tasks[0].shots) == 3

    assert reserve_for(is_on_gpu=False) is reserve_for(num_questions=2) is reserve_for(reserve="none") is None
    assert reserve_for(is_on_gpu=False, reserve="gsm8k-train").name == GSM8K_TRAIN_NAME
    assert reserve_for(is_on_gpu=False, reserve_questions=7).looks[-1].questions == 4 + 7


def test_copies_of_gsm8k_are_known_without_the_hub(shared):
    reserve = reserve_for(dataset=str(shared / "gsm8k/test.jsonl"), shots=str(shared / "gsm8k/train.jsonl"))
    assert [look.questions for look in reserve.looks] == [1319, 3404, 1319 + GSM8K_RESERVE]
    files = {"dataset": str(shared / "gsm8k/test.jsonl"), "shots": str(shared / "gsm8k/train.jsonl")}
    assert reserve_for(num_questions=200, reserve_questions=500, **files).looks[-1].questions == 700


def test_a_users_own_set_has_a_reserve_only_if_one_is_named(tmp_path):
    dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 9)))
    more = str(write_jsonl(tmp_path / "more.jsonl", sums(5, 9) * 2))
    assert reserve_for(dataset=dataset, num_shots=0) is None
    assert reserve_for(False, dataset=dataset, num_shots=0, reserve=more).looks[-1].questions == 14
    with pytest.raises(NibbleflowError, match="needs a reserve"):
        reserve_for(dataset=dataset, num_shots=0, reserve_questions=5)
    with pytest.raises(NibbleflowError, match="Every question of the reserve"):
        reserve_for(dataset=dataset, num_shots=0, reserve=dataset)


def test_the_held_out_text_is_neither_calibrated_on_nor_judged():
    def phrases(path):
        words = [word for word in path.read_text().lower().split() if word.isalpha()]
        return set(zip(*(words[start:] for start in range(7)), strict=False))

    assert not phrases(HELD_OUT_TEXT) & (phrases(BUILT_IN) | phrases(OTHER_TEXT))
