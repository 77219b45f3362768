"""What counts as a regression, and when upstream is released."""

import json
import shutil

import pytest

from nibbleflow.errors import UsageError
from nibbleflow.evaluate.nights import BadNightError
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.promotion import promote, rollback
from nibbleflow.registry.registry import Registry
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT, cli, proxy_for_everything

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
    quick = {"store": store, "recipe": "max", "weight_only": True, "device": "cpu"}
    trial = release("owner/m", "m", promote=False, **quick, **task)
    first = trial.result.version
    assert not trial.promoted and not Registry(store).aliases("m").history()
    assert trial.promote_command == f"nibbleflow promote m@{first} --store {store}"
    assert trial.result.parameters["dataset"] == task["dataset"]
    assert promote(Registry(store), "m", first, "production").evidence
    assert release("owner/m", "m", margin=100, alias="dev", **quick, **task).result.version == first

    # The nights run as on another host, which has only the store, and has it in another place.
    (tmp_path / "q.jsonl").unlink()
    store = str(shutil.move(store, tmp_path / "moved"))
    assert "below the release's" in night(250).reason
    assert night(300).outcome == (drifted := night(286)).outcome == "ok"
    assert "14 of 400 answers differ" in drifted.reason and scripted_engine["deterministic"]
    assert "answers differ" not in night(286, engine="reference").reason
    assert not scripted_engine["deterministic"]
    assert "7.0 points below" in night(272).reason  # each step was within noise, but not the two together
    assert [night(250, accept=accept).outcome for accept in (True, False)] == ["accepted", "ok"]

    hub.publish("owner/m", tiny(seed=1))
    scripted_engine["knows"] = range(300)
    (copy,) = (tmp_path / "moved/models/m/inputs").glob("*/q.jsonl")
    release("owner/m", "m", promote=False, **quick | task | {"store": store, "dataset": str(copy)})
    assert (new := night(300)).version != first and new.version in new.upstream
    rollback(Registry(store), "m", "production")
    shutil.rmtree(tmp_path / "moved/models/m/sources/production")  # as if it had been promoted by hand
    GarbageCollector(Registry(store), "m", 0, 0).run(dry_run=False)
    assert ((again := night(300)).version, again.upstream) == (first, None)
    hub.status = 403
    assert (
        (down := night(300)).outcome == "error" and down.accuracy.value == 0.75 and "upstream" in down.reason
    )
    assert (tmp_path / "moved/models/m/nights/trend.html").read_text().count("<circle") == 2 * 10
    with pytest.raises(UsageError, match="no notification block"):
        nightly("m", store=store, notify="slack-webhook/misspelt")


@pytest.mark.slow
def test_damage_to_one_model_leaves_the_others_nights_alone(prefect, scripted_engine, tiny, tmp_path):
    def nights(**options):
        with pytest.raises(BadNightError) as failure:
            nightly(store=registry.url, device="cpu", **options)
        return {night.name: night for night in failure.value.nights}

    registry = Registry(str(tmp_path / "store"))
    scripted_engine["knows"] = range(9)
    options = {"store": registry.url, "recipe": "max", "weight_only": True, "device": "cpu", "margin": 100}
    options |= {"dataset": str(write_jsonl(tmp_path / "q.jsonl", sums(0, 9))), "num_shots": 0}
    version = release(str(tiny()), "m", fidelity_texts=0, **options).result.version
    shutil.copytree(tmp_path / "store/models/m", tmp_path / "store/models/cut")
    registry.storage.write(f"models/cut/versions/{version}/nibbleflow.json", b"{")
    registry.storage.write("models/@eaDir/SYNOINDEX", b"x")
    tonight = nights()
    assert {name: night.outcome for name, night in tonight.items()} == {"cut": "error", "m": "ok"}
    assert "nibbleflow.json" in tonight["cut"].reason

    shutil.rmtree(tmp_path / "store/models/m/nights/answers")
    assert "--accept" in nights(name="m")["m"].reason
    assert nights(accept=True)["m"].outcome == "accepted"

    (result,) = (tmp_path / "store/models/m/results" / version).glob("*.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"format_version": 99}))
    assert "format version 99" in nights(name="m")["m"].reason


def test_the_command_reaches_prefect_past_a_proxy_and_names_a_missing_model(prefect, tmp_path):
    with proxy_for_everything() as proxied:
        (night,) = cli("nightly", "absent", "--store", tmp_path / "store", "--json", status=1)["nights"]
    assert not proxied
    assert "absent@production is not in the store" in night["reason"] and not (tmp_path / "store").exists()
