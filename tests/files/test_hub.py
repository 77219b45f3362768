"""The hub client, where a repository is gated, the hub is busy or the host is never online."""

import json
import shutil
import time
from contextlib import nullcontext
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.files import hub_requests
from nibbleflow.files.hub import HubRepository
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate
from tests.support.services import proxy_for_everything

REPO = "owner/tiny"
WEIGHTS = "model.safetensors"
TEMPLATE = "additional_chat_templates/tool_use.jinja"
ONLINE = HubOptions()
OFFLINE = HubOptions(offline=True)


@pytest.fixture
def listing_path(hub, tmp_path):
    """Publish a repository, and return where its listing is cached."""
    (tmp_path / "repo" / TEMPLATE).parent.mkdir(parents=True)
    (tmp_path / "repo" / TEMPLATE).write_text("{{ tools }}")
    (tmp_path / "repo" / WEIGHTS).write_text("weights")
    commit = hub.publish(REPO, tmp_path / "repo")
    return hub.cache / "models--owner--tiny/.nibbleflow" / f"{commit}.json"


@pytest.fixture
def pauses(monkeypatch):
    """Record the pauses that the hub asks for, instead of making them."""
    recorded = []
    monkeypatch.setattr(hub_requests, "time", SimpleNamespace(sleep=recorded.append, time=time.time))
    return recorded


def download(name=WEIGHTS, options=ONLINE):
    repository = HubRepository(REPO, options)
    repository.ensure([name])
    return (repository.folder / name).read_text()


def test_a_download_counts_its_bytes(hub, listing_path, monkeypatch):
    amounts = []
    monkeypatch.setattr("nibbleflow.files.hub.show_progress", lambda *_: nullcontext(amounts.append))
    assert len(download()) == sum(amounts)


def test_a_listing_without_hashes_is_never_kept(hub, listing_path, monkeypatch):
    hub.gate_token = "granted"
    with pytest.raises(NibbleflowError, match="needs HF_TOKEN"):
        download()
    assert not listing_path.exists()
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert download() == "weights"


@pytest.mark.parametrize("sha256", ["*" * 64, "0" * 64])
def test_a_wrong_listing_in_the_cache_is_replaced(listing_path, sha256):
    HubRepository(REPO, ONLINE)
    listing = json.loads(listing_path.read_text())
    listing["files"][WEIGHTS]["lfs_sha256"] = sha256
    listing_path.write_text(json.dumps(listing))
    assert download() == "weights"
    assert sha256 not in listing_path.read_text()


def test_a_subfolder_is_listed_although_an_earlier_release_listed_only_the_top(listing_path):
    HubRepository(REPO, ONLINE)
    top = {WEIGHTS: json.loads(listing_path.read_text())["files"][WEIGHTS]}
    listing_path.write_text(json.dumps({"format_version": 1, "files": top}))
    assert download(TEMPLATE) == download(TEMPLATE, OFFLINE) == "{{ tools }}"


@pytest.mark.parametrize("route", ["/revision/", "/tree/"])
@pytest.mark.parametrize("form", ["seconds", "date", "rate limit"])
def test_the_pause_that_the_hub_asks_for_is_made(hub, listing_path, pauses, route, form):
    headers = {
        "seconds": {"Retry-After": "90"},
        "date": {"Retry-After": formatdate(time.time() + 90, usegmt=True)},
        "rate limit": {"RateLimit": '"api";r=0;t=90'},
    }[form]
    hub.refusal = lambda method, path: (429, headers) if route in path and not pauses else None
    assert download() == "weights"
    assert pauses == [pytest.approx(90, abs=30)]


@pytest.mark.parametrize("refused", ["HEAD", "GET"])
def test_a_download_waits_out_the_pause(hub, listing_path, refused):
    times = []

    def refuse_for_a_second(method, path):
        if method == refused and "/resolve/" in path:
            times.append(time.monotonic())
            return (429, {"Retry-After": "1"}) if times[-1] < times[0] + 1 else None
        return None

    hub.refusal = refuse_for_a_second
    assert download() == "weights"
    assert sum(when < times[0] + 1 for when in times) <= 2  # huggingface_hub repeats a HEAD once at once


def test_pauses_have_a_limit(hub, listing_path, pauses):
    hub.refusal = lambda *_: (429, {"Retry-After": "86400"})
    with pytest.raises(NibbleflowError, match="a pause of 86400 s"):
        download()
    assert pauses == []
    hub.refusal = lambda *_: (429, {})
    with pytest.raises(UnreachableError, match="HTTP 429"):
        download()
    assert pauses == [1, 2, 4, 8, 16]


def test_a_listing_that_never_comes_is_given_up(hub, listing_path, monkeypatch):
    monkeypatch.setattr(hub_requests, "REPLY_SECONDS", 0.1)
    hub.refusal = lambda method, path: time.sleep(1) if "/tree/" in path else None
    with pytest.raises(UnreachableError, match="Timeout"):
        download()


@pytest.mark.parametrize(
    ("route", "part"), [("/tree/", r"the list of files at commit \w{12}"), ("/resolve/", r"\w+\.\w+")]
)
def test_what_a_mirror_lacks_is_named(hub, listing_path, route, part):
    hub.refusal = lambda method, path: (404, {}) if route in path else None
    with pytest.raises(NibbleflowError, match=f"does not have {part} of model {REPO}.*--revision"):
        download()


def test_a_misspelt_name_is_not_blamed_on_a_mirror(hub):
    with pytest.raises(NibbleflowError, match="Check the name"):
        HubRepository("owner/misspelt", HubOptions(revision="a" * 40))


def test_the_way_out_of_a_cache_of_plain_files_works(hub, tiny):
    commit = hub.publish(REPO, tiny())
    root = hub.cache / "models--owner--tiny"
    shutil.copytree(tiny(), root / "snapshots" / commit)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    with pytest.raises(NibbleflowError, match="give the path of the folder") as refusal:
        locate(REPO, hub=OFFLINE)
    named_folder = str(refusal.value).rpartition(": ")[2]
    assert locate(named_folder, hub=OFFLINE).path == root / "snapshots" / commit
    assert hub.requests == []


def test_a_mirror_on_loopback_is_reached_past_a_proxy(listing_path):
    from huggingface_hub import close_session

    close_session()  # the next one reads the environment again
    with proxy_for_everything() as proxied:
        assert download() == "weights"
    close_session()
    assert not proxied
