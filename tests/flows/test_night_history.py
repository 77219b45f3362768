"""Which earlier nights a night is compared with, when questions, code or records have changed."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import run
from nibbleflow.evaluate.evaluation import Evaluation, tally
from nibbleflow.evaluate.nights import Night, trend_page
from nibbleflow.evaluate.servers import ModelServer
from nibbleflow.evaluate.statistics import Estimate
from nibbleflow.evaluate.task import load_task
from nibbleflow.lifecycle import nights
from nibbleflow.lifecycle.night_records import store_night
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.registry import Registry
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving
from tests.support.services import cli

QUESTIONS = sums(0, 400)
ONE_MORE = sums(900, 1)


class Nights:
    """Runs the nights of one version on a scripted server, without Prefect."""

    def __init__(self, folder):
        self.registry = Registry(str(folder / "store"))
        self.answers = self.registry.documents("m", "nights/answers")
        self._questions = folder / "q.jsonl"

    def __call__(self, knows, rows=QUESTIONS, accept=False, tokenizer=None, **changes):
        dataset = str(write_jsonl(self._questions, rows))
        options = ReleaseOptions(
            model="m", name="m", store=self.registry.url, dataset=dataset, num_shots=0, fidelity_texts=0
        )
        options = replace(options, **changes)
        task = load_task(options, HubOptions())
        with serving(Script(knowing(range(knows)))) as url, ModelServer(url) as server:
            tonight = run.evaluate(server, task).model_copy(update={"tokenizer": tokenizer})
        history = nights.read_history(options, task, tonight, None, accept)
        judged = nights.judge_night(options, task, "0" * 12, tonight, None, history, accept)
        return store_night(self.registry, judged, tonight)

    def regrade_first(self, is_correct):
        """Mark the first night's answers as another scorer might have."""
        key = self.answers.names()[0]
        stored = self.answers.require(key, Evaluation)
        answers = [answer.model_copy(update={"correct": is_correct}) for answer in stored.answers]
        self.answers.write(key, stored.model_copy(update=tally(answers)))


@pytest.fixture
def night(tmp_path):
    return Nights(tmp_path)


@pytest.mark.parametrize(
    ("rows", "num_shared"),
    [(QUESTIONS + ONE_MORE, 400), (ONE_MORE + QUESTIONS[::-1], 400), (QUESTIONS[1:], 399)],
    ids=["added", "reordered", "removed"],
)
def test_an_alarm_outlasts_a_change_to_the_questions(night, rows, num_shared):
    assert [night(300).outcome, night(250).outcome] == ["ok", "regression"]
    changed = night(250, rows)
    assert changed.outcome == "regression" and "12.5 points below" in changed.reason
    assert f"on the {num_shared} shared questions" in changed.reason
    assert night(300, rows).outcome == "ok"


@pytest.mark.parametrize("changes", [{"rows": sums(500, 400)}, {"num_questions": 20}, {"max_new_tokens": 99}])
def test_an_alarm_stands_until_a_night_could_have_seen_the_loss(night, changes):
    assert [night(300).outcome, night(250).outcome] == ["ok", "regression"]
    assert "too few questions" in night(250, **changes).reason
    outcomes = [night(250, accept=accept, **changes).outcome for accept in (False, True, False)]
    assert outcomes == ["regression", "accepted", "ok"]


def test_small_losses_cannot_add_up_across_changes_to_the_questions(night):
    assert [night(300).outcome, night(286, QUESTIONS + ONE_MORE).outcome] == ["ok", "ok"]
    assert "7.0 points below" in night(272, QUESTIONS + sums(900, 2)).reason


def test_a_night_that_another_scorer_marked_is_marked_again(night):
    night(300)
    night.regrade_first(is_correct=False)
    assert "12.5 points below" in night(250).reason
    night.regrade_first(is_correct=True)
    assert night(300).outcome == "ok"


def test_tokenizer_hashes_are_compared_only_within_one_scheme(night):
    night(300, tokenizer="0123abcd")
    assert night(300, tokenizer="2:aa-bb-cc").outcome == "ok"
    assert "tokenizer" in night(300, tokenizer="2:aa-dd-cc").reason


@pytest.mark.parametrize("damage", ["deleted", "cut", "short of answers"])
def test_accept_gets_past_a_baselines_damaged_answers(night, damage):
    night(300)
    (key,) = night.answers.names()
    stored = night.answers.require(key, Evaluation)
    if damage == "deleted":
        night.answers.delete(key)
    elif damage == "cut":
        night.registry.storage.write(f"{night.answers.root}/{key}.json", b'{"answers": [')
    else:
        night.answers.write(key, stored.model_copy(update={"answers": stored.answers[:9]}))
    with pytest.raises(NibbleflowError, match=f"{key}.json is .*--accept"):
        night(300)
    outcomes = [night(300, accept=True).outcome, night(300).outcome, night(250).outcome]
    assert outcomes == ["accepted", "ok", "regression"]


def test_a_cut_record_of_a_night_is_mentioned(night):
    night(300)
    night(300)
    night.registry.storage.write(f"models/m/nights/{night.answers.names()[-1]}.json", b"{")
    later = night(250)
    assert later.outcome == "regression" and "1 record(s) of earlier nights cannot be read" in later.reason


def test_gc_trims_the_answers_that_no_night_will_need(night):
    for knows in (300, 299, 250, 290):
        night(knows)
    first, _, _, last_good = keys = night.answers.names()
    command = ["gc", "--store", night.registry.url, "--json"]
    assert cli(*command)["night_answers"] == 0
    assert cli(*command, "--keep-days", 0, "--dry-run")["night_answers"] == 2
    assert night.answers.names() == keys
    assert cli(*command, "--keep-days", 0)["bytes"] > 0
    assert night.answers.names() == [first, last_good]
    assert "7.0 points below" in night(272).reason


def test_the_trend_page_shows_the_limits_and_links_to_the_report(night, tmp_path):
    night.registry.results("m", "0" * 12).write_page("2026 #1", "the report")
    night(30, QUESTIONS[:40], margin=5)
    trend = Path(night(30, QUESTIONS[:40], margin=5).trend_url)
    page = trend.read_text()
    assert "<h1>OK</h1>" in page and "may fall by 5 points" in page and page.count("Limit: 70<") == 1
    (link,) = set(re.findall('href="(.*?)"', page))
    assert (trend.parent / unquote(urlsplit(link).path)).read_text() == "the report"

    stored = night.registry.documents("m", "nights")
    with_kl = stored.require(stored.names()[0], Night)
    with_kl.kl = {"replies": Estimate(value=0.01, low=0, high=0.02)}
    assert f"Limit: {with_kl.max_kl:g}<" in trend_page("m", [with_kl], {})


@pytest.mark.parametrize("margin", [0, 100])
def test_the_trend_page_is_not_green_at_no_accuracy(night, margin):
    tonight = night(0, QUESTIONS[:10], margin=margin)
    page = Path(tonight.trend_url).read_text().partition("<body>")[2]
    assert tonight.outcome == "ok" and "too low to judge" in page
    assert "OK" not in page and 'class="pass' not in page
