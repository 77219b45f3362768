"""Publishing a version, with the real hub client and a hub-like server on loopback."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from hypothesis import given, settings

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.lineage import Lineage, Origin
from nibbleflow.checkpoint.manifest import MANIFEST, build_manifest, read_manifest
from nibbleflow.checkpoint.verify import manifest_for, verify
from nibbleflow.errors import CheckpointError, NibbleflowError, UnreachableError, UsageError
from nibbleflow.evaluate.gate import Check
from nibbleflow.evaluate.results import Result
from nibbleflow.lifecycle.publishing.card import card_text
from nibbleflow.lifecycle.publishing.redaction import public_manifest
from tests.compatibility.test_stored_formats import unpack
from tests.support.commands import run
from tests.support.markdown import hostile_texts, one_line, outline, shown_texts
from tests.support.models import editing_json, flip_byte
from tests.support.services import free_port

REPO = "owner/tiny-nvfp4"
TOKEN = "may-write"
PRODUCTION = "8ae088aaf3da"  # in the 0.3 store
LATER = "20270101T000000000000Z-abcdef"


@pytest.fixture
def registry(hub, tmp_path, monkeypatch):
    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    hub.write_token = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NIBBLEFLOW_STORE", str(tmp_path / "store"))
    return unpack("0.3", tmp_path / "store")


def publish(*flags, reference="tiny@production"):
    return run("publish", reference, REPO, *flags, "--json")


def card(hub, name="README.md"):
    return ModelCard(hub.files(REPO)[name].decode())


def latest_result(registry):
    results = registry.results("tiny", PRODUCTION)
    return results.require(results.names()[-1], Result)


def store_result(registry, result, **changes):
    registry.results("tiny", PRODUCTION).write(LATER, result.model_copy(update=changes).stored())


def push_changed(registry, folder, change):
    """Store a changed copy of production, which no release has judged."""
    shutil.copytree(registry.location("tiny", PRODUCTION), folder)
    (folder / MANIFEST).unlink()
    change(folder)
    registry.push(folder, "tiny", manifest := manifest_for(folder))
    return f"tiny@{manifest.version}"


def test_a_version_is_published_privately_in_one_commit_and_fetched_back(registry, hub, capfd):
    published = publish()
    assert published["private"] and published["changed"] and hub.private == {REPO} and len(hub.messages) == 1
    assert not [path for path in hub.requests if "xet" in path] and len(hub.large_uploads) == 1
    assert "%|" not in capfd.readouterr().err  # no bar, since there is no terminal
    fetched = run("fetch", REPO, "--json")
    folder = Path(fetched["path"])
    assert fetched["commit"] == published["commit"]
    assert read_manifest(folder).version == PRODUCTION
    assert build_manifest(verify(folder), read_manifest(folder).provenance).version == PRODUCTION

    text = card(hub).text
    assert "passed nibbleflow's gate" in text and f"vllm serve {REPO}" in text
    assert "accuracy against production" in text and "no model could have failed on accuracy" in text
    assert "system prompt" not in text and "Not every server loads" not in text
    assert card(hub).data.to_dict() == {"pipeline_tag": "text-generation", "tags": ["nibbleflow", "nvfp4"]}

    again = publish("--public")
    assert (again["commit"], again["changed"], again["private"]) == (published["commit"], False, True)
    assert len(hub.messages) == len(hub.large_uploads) == 1


@pytest.mark.parametrize("release", ["0.1", "0.4"])
def test_other_stores_are_published_without_their_paths(registry, hub, tmp_path, release):
    old = unpack(release, tmp_path / "old")
    for manifest in old.versions("tiny"):
        assert not publish("--store", old.url, "--public", reference=f"tiny@{manifest.version}")["private"]
        assert manifest.provenance.source.encode()[:8] not in b"".join(hub.files(REPO).values())


def test_nothing_private_in_a_result_or_a_manifest_is_published(registry, hub):
    result = latest_result(registry)
    for evaluation in (result.source, result.candidate):
        evaluation.dataset = evaluation.model = "SECRET.csv"
        evaluation.warnings = ["SECRET"]
        for answer in evaluation.answers:
            answer.question = answer.output = "SECRET"
    result.verdict.warning = result.verdict.next_command = "SECRET"
    result.verdict.checks += [
        Check(name="KL", outcome="pass", reason="KL was not measured, because SECRET"),
        Check(name="/SECRET/a", outcome="pass", reason="it repeats 'SECRET'"),
    ]
    origin = Origin(model="s3://SECRET/a", version="0" * 12)
    lineage = Lineage(checkpoint="SECRET", adapter=origin, base=origin)
    store_result(registry, result, model="SECRET/relative", parameters={"system": "SECRET"}, lineage=lineage)
    with editing_json(Path(registry.location("tiny", PRODUCTION), MANIFEST)) as manifest:
        manifest["results"]["parameters"]["store"] = "s3://SECRET"
        manifest["provenance"]["notes"] = [
            "in the source: SECRET is not used",
            "see /SECRET",
            "a public note",
            "SGLang 0.5.17 refuses a weight-only export",
        ]
        manifest["provenance"]["calibration"] |= {"name": "SECRET.txt", "sha256": "SECRET"}
    publish()
    sent = b"".join(hub.files(REPO).values()).decode("latin-1") + "".join(hub.messages)
    assert not [text for text in ("SECRET", "/tmp/example", registry.url, TOKEN) if text in sent]
    assert "a public note" in card(hub).text and "KL was not measured" in card(hub).text
    assert "asked with a system prompt" in card(hub).text and "Not every server loads" in card(hub).text


@pytest.mark.parametrize("relation", ["quantized", "finetune"])
def test_the_card_names_a_base_on_the_hub_and_takes_its_licence(registry, hub, relation):
    licence = {"license": "other", "license_name": "own", "license_link": "https://a.example/-->"}
    commit = hub.commit("maker/base", {"README.md": f"---\n{json.dumps(licence)}\n---\nText".encode()})
    changes = {"model": "maker/base", "commit": commit}
    if relation == "finetune":
        base = Origin(**changes, version="0" * 12)
        changes = {"lineage": Lineage(adapter=Origin(model="/runs/lora", version="1" * 12), base=base)}
    store_result(registry, latest_result(registry), **changes)

    hub.status = 401
    with pytest.raises(NibbleflowError, match=r"licence could not be read.*--license"):
        publish()
    hub.status = None
    publish()
    expected = licence | {"base_model": "maker/base", "base_model_relation": relation}
    assert card(hub).data.to_dict().items() >= expected.items() and card(hub).text.count("-->") == 2

    store_result(registry, latest_result(registry), model="/another", commit=None, lineage=None)
    publish("--license", "mit")
    publish()
    assert card(hub).data.license == "mit" and not card(hub).data.to_dict().keys() & expected.keys() - {
        "license"
    }


@pytest.mark.parametrize("state", ["fail", "inconclusive", "damaged", "unjudged"])
def test_a_version_that_has_not_passed_needs_force_and_its_card_says_so(registry, hub, state):
    reference = "tiny@ff55a1c57448" if state == "unjudged" else "tiny@production"
    result = latest_result(registry)
    result.verdict.outcome = state if state in ("fail", "inconclusive") else "pass"
    store_result(registry, result)
    if state == "damaged":
        registry.results("tiny", PRODUCTION).write(LATER, {})
    with pytest.raises(NibbleflowError, match=r"was not published.*--force"):
        publish(reference=reference)
    text = run("publish", reference, REPO, "--force", "--dry-run")
    assert not hub.requests
    publish("--force", reference=reference)
    assert text == hub.files(REPO)["README.md"].decode()
    assert "not pass" in text and "model passed" not in text


def test_a_later_version_removes_stale_files_and_keeps_the_owners(registry, hub, tmp_path):
    def shard_otherwise(folder):
        (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
        (folder / "LICENSE").write_text("The licence")

    hub.commit(
        REPO, {"README.md": b"---\nlicense: mit\n---\nMy words", "logo.png": b"", "old/a.safetensors": b"a"}
    )
    with pytest.raises(NibbleflowError, match="is public"):
        publish()
    hub.private.add(REPO)
    publish("--force", reference=push_changed(registry, tmp_path / "a", shard_otherwise))
    assert hub.files(REPO)["LICENSE"] == b"The licence"
    readme = hub.files(REPO)["README.md"].replace(b"- nvfp4\n", b"- nvfp4\n- mine\n") + b"\nMy last words"
    hub.commit(REPO, hub.files(REPO) | {"README.md": readme})

    assert publish()["removed"] == ["LICENSE", "model-00001-of-00001.safetensors"]
    version_files = registry.resolve("tiny", PRODUCTION).files.keys()
    assert hub.files(REPO).keys() - version_files == {"README.md", MANIFEST, "logo.png", "old/a.safetensors"}
    text = card(hub).text.strip()
    assert text.startswith("My words") and text.endswith("My last words") and "not pass" not in text
    assert card(hub).data.license == "mit" and "mine" in card(hub).data.tags


def test_a_versions_own_readme_stays_and_the_card_goes_beside_it(registry, hub, tmp_path):
    reference = push_changed(
        registry, tmp_path / "a", lambda folder: (folder / "README.md").write_text("Mine")
    )
    publish("--force", reference=reference)
    assert hub.files(REPO)["README.md"] == b"Mine" and "not passed" in card(hub, "MODEL_CARD.md").text
    assert f"tiny@{manifest_for(Path(run('fetch', REPO, '--json')['path'])).version}" == reference
    assert publish()["removed"] == ["MODEL_CARD.md"] and "Mine" not in card(hub).text


def test_another_model_in_the_repository_is_not_overwritten(registry, hub):
    hub.commit(REPO, {"model.safetensors": b"the 16-bit weights"})
    with pytest.raises(NibbleflowError, match="did not publish"):
        publish("--force")
    assert not hub.messages and not hub.large_uploads


@pytest.mark.parametrize(
    ("file", "content", "finding"),
    [
        ("generation_config.json", '{\n"_name_or_path": "/srv/a/run"}', "line 2 seems to hold a local path"),
        ("README.md", "Trained from s3://team/data", "a bucket's address"),
        ("modeling.py", f"login('hf_{'a' * 34}')", "a key"),
        ("train.jsonl", "{}", "not one of a model's files"),
    ],
)
def test_private_text_in_a_versions_files_is_refused(registry, hub, tmp_path, file, content, finding):
    reference = push_changed(registry, tmp_path / "a", lambda folder: (folder / file).write_text(content))
    with pytest.raises(NibbleflowError, match=f"{file}: .*{finding}"):
        publish("--force", reference=reference)
    assert not hub.requests
    assert publish("--force", "--as-is", "--dry-run", reference=reference)["card"]


def test_damage_is_found_before_the_hub_is_asked(registry, hub):
    flip_byte(Path(registry.location("tiny", PRODUCTION), "model.safetensors"))
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        publish()
    assert not hub.requests


def test_the_hubs_refusals_are_explained(registry, hub, monkeypatch):
    with pytest.raises(UsageError, match="OWNER/MODEL"):
        run("publish", "tiny@production", "no-owner")
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(NibbleflowError, match="needs a hub token"):
        publish()
    with pytest.raises(NibbleflowError, match=r"HTTP 401.*not accept the token"):
        publish("--token", "expired")
    with pytest.raises(NibbleflowError, match=r"HTTP 403.*may write there"):
        publish("--token", "read-only")
    hub.refusal = lambda method, path: (403, {}) if method == "PUT" else None
    with pytest.raises(NibbleflowError, match=r"refused to write.*HTTP 403"):
        publish("--token", TOKEN)
    hub.refusal = lambda method, path: None
    with pytest.raises(NibbleflowError, match="not one of the known ones"):
        publish("--license", "made-up")
    hub.refusal = lambda method, path: "/commit/" in path and not hub.commit(REPO, {"theirs": b""})
    with pytest.raises(NibbleflowError, match="changed the repository meanwhile"):
        publish()
    assert not hub.messages
    hub.refusal = lambda method, path: None
    hub.ignored = {"config.json"}
    with pytest.raises(NibbleflowError, match=r"lacks config\.json"):
        publish()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UnreachableError, match="did not answer"):
        publish()


def test_a_users_text_stays_text_in_the_card(tmp_path):
    registry = unpack("0.3", tmp_path)
    stored = registry.resolve("tiny", PRODUCTION)
    summary = summarize_model(registry.checkout("tiny", stored))
    result = latest_result(registry)

    def card_with(text):
        manifest = public_manifest(stored, result)
        manifest.provenance.recipe = text
        manifest.provenance.notes = [text]
        result.verdict.checks = [Check(name=text, outcome="pass", reason=text)]
        return card_text(REPO, manifest, summary, result)

    @settings(max_examples=15)
    @given(hostile_texts.filter(one_line))
    def check(text):
        assert outline(card_with(text)) == outline(card_with("word"))
        assert shown_texts(card_with(text)).count(one_line(text)) >= 2

    check()
