"""What counts as a regression, and when upstream is released."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from nibbleflow.errors import UsageError
from nibbleflow.evaluate.nights import BadNightError
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from nibbleflow.registry.promotion import rollback
from nibbleflow.registry.registry import Registry
from tests.support.questions import sums, write_jsonl
from tests.support.scripted import Script, knowing, serving
from tests.support.services import WITH_PREFECT, cli

pytestmark = WITH_PREFECT


def test_nights(prefect, scripted_engine, hub, tiny, tmp_path):
    def night(knows, **options):
        scripted_engine["knows"] = range(knows)
        try:
            (outcome,) = nightly("m", store=store, device="cpu", **options)
        except BadNightError as error:
            (outcome,) = error.nights
        return outcome

    store = str(tmp_path / "store")
    scripted_engine["knows"] = range(300)
    hub.publish("owner/m", tiny())
    task = {
        "dataset": str(write_jsonl(tmp_path / "q.jsonl", sums(0, 400))),
        "num_shots": 0,
        "fidelity_texts": 0,
    }
    first = release(
        "owner/m", "m", store=store, recipe="max", weight_only=True, device="cpu", **task
    ).result.version
    lax = {
        "store": store,
        "recipe": "max",
        "weight_only": True,
        "device": "cpu",
        "margin": 100,
        "alias": "dev",
    }
    assert release("owner/m", "m", **lax, **task).result.version == first
    assert "below the release's" in night(250).reason
    assert night(300).outcome == (drifted := night(286)).outcome == "ok"
    assert "14 of 400 answers differ" in drifted.reason and scripted_engine["deterministic"]
    assert "answers differ" not in night(286, engine="reference").reason
    assert not scripted_engine["deterministic"]
    assert "7.0 points below" in night(272).reason  # each step was within noise, but not the two together
    assert [night(250, accept=accept).outcome for accept in (True, False)] == ["accepted", "ok"]

    hub.publish("owner/m", tiny(seed=1))
    assert (new := night(300)).version != first and new.version in new.upstream
    rollback(Registry(store), "m", "production")
    assert ((again := night(300)).version, again.upstream) == (first, None)
    hub.status = 403
    assert (
        (down := night(300)).outcome == "error" and down.accuracy.value == 0.75 and "upstream" in down.reason
    )
    assert (tmp_path / "store/models/m/nights/trend.html").read_text().count("<circle") == 2 * 10
    with pytest.raises(UsageError, match="no notification block"):
        nightly("m", store=store, notify="slack-webhook/misspelt")


def test_the_command_names_a_model_that_is_not_there(prefect, tmp_path):
    (night,) = cli("nightly", "absent", "--store", tmp_path / "store", "--json", status=1)["nights"]
    assert "absent@production is not in the store" in night["reason"] and not (tmp_path / "store").exists()
