"""Finding a version, its verdict and its report: the commands list, show and report."""

import json
import os
import shutil
from pathlib import Path

import httpx
import pytest

from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.registry import catalog
from nibbleflow.registry.registry import Registry
from nibbleflow.registry.storage.folder import FolderStorage
from tests.compatibility.test_stored_formats import unpack
from tests.support.commands import run

# The versions of the 0.3 store.
FIRST = "4e6dd546d044"
RIVAL = "9edadbc117c0"
PRODUCTION = "8ae088aaf3da"
PUSHED = "ff55a1c57448"
LATER = "20270101T000000000000Z-abcdef"


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("NIBBLEFLOW_STORE", str(tmp_path / "store"))
    return unpack("0.3", tmp_path / "store")


def reject(registry, version, accuracy=0.25):
    """Store a later result, in which the version fails."""
    results = registry.results("tiny", version)
    result = json.loads(registry.storage.read(f"{results.root}/{results.names()[0]}.json"))
    result["time"] = "2027-01-01T00:00:00Z"
    result["verdict"] |= {"outcome": "fail", "next_command": "nibbleflow release again"}
    result["candidate"]["accuracy"] = accuracy
    results.write(LATER, result)
    results.write_page(LATER, "<h1>Fail é</h1>")
    catalog.store_headline(registry, "tiny", version, LATER)
    return Path(results.url(f"{LATER}.json"))


def listed():
    versions = run("list", "tiny", "--json")["versions"]
    return {entry["version"]: (entry["verdict"], entry["accuracy"]) for entry in versions}


def test_list_gives_the_latest_verdicts_newest_first(registry):
    reject(registry, RIVAL)
    os.utime(Path(registry.location("tiny", PUSHED), "nibbleflow.json"), (86_400, 86_400))
    assert list(listed().items()) == [
        (RIVAL, ("fail", 0.25)),
        (PRODUCTION, ("pass", 0.0)),
        (FIRST, ("pass", 0.0)),
        (PUSHED, (None, None)),
    ]
    rows = [" ".join(line.split()) for line in run("list", "tiny").splitlines()]
    assert rows[1].startswith(f"tiny {RIVAL} 2027-01-01 00:00 0.0 MB")
    assert rows[1].endswith("fail 25.0% - /tmp/example/model") and "pass 0.0% production" in rows[2]
    assert "1970-01-02" in rows[4]


def test_a_result_without_labels_has_no_accuracy(registry):
    reject(registry, RIVAL, accuracy=None)
    assert listed()[RIVAL] == ("fail", None)


def test_list_does_not_read_a_result_that_has_a_headline(registry, monkeypatch):
    reject(registry, RIVAL)
    keys = []
    read = FolderStorage.read
    monkeypatch.setattr(FolderStorage, "read", lambda self, key: keys.append(key) or read(self, key))
    assert listed()[RIVAL] == ("fail", 0.25)
    assert keys and not [key for key in keys if f"results/{RIVAL}" in key]


@pytest.mark.parametrize("content", ['{"verdict": {"outco', '{"format_version": 99}'])
def test_a_damaged_result_is_listed_and_shown_as_unreadable(registry, content):
    reject(registry, RIVAL).write_text(content)
    assert listed()[RIVAL] == ("unreadable", None)
    assert run("show", f"tiny@{RIVAL}", "--json")["result"] is None
    assert "unreadable" in run("show", f"tiny@{RIVAL}")


def test_a_rejected_candidate_is_shown_and_its_report_outlasts_it(registry, tmp_path):
    reject(registry, RIVAL)
    shown = run("show", f"tiny@{RIVAL}")
    assert "FAIL" in shown and "nibbleflow release again" in shown and f"{LATER}.html" in shown
    shutil.rmtree(registry.location("tiny", RIVAL))
    run("report", f"tiny@{RIVAL}", tmp_path / "new/report.html")
    assert (tmp_path / "new/report.html").read_text() == "<h1>Fail é</h1>"


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3", "0.4"])
def test_old_stores_are_shown(tmp_path, release):
    store = ["--store", unpack(release, tmp_path / "store").url]
    shown = run("show", "tiny@production", *store, "--json")
    assert shown["aliases"] == ["production"] and shown["verdict"] == shown["result"]["verdict"]["outcome"]
    assert shown["provenance"]["source"] in run("show", "tiny@production", *store)
    assert shown["version"] in run("list", *store)
    if release in ("0.1", "0.2"):
        with pytest.raises(NibbleflowError, match="no report was stored"):
            run("report", "tiny@production", tmp_path, *store)
    else:
        run("report", "tiny@production", tmp_path, *store)
        assert (tmp_path / "tiny-production.html").read_bytes() == Path(shown["report_url"]).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ([f"tiny@{PUSHED}", "--link"], NibbleflowError, "no release has judged it"),
        (["tiny@" + "0" * 12, "--link"], NibbleflowError, "is not in the store"),
        (["tiny@staging", "--link", "--trend"], NibbleflowError, "no trend page"),
        ([f"tiny@{FIRST}", "--link", "--trend"], UsageError, "belongs to an alias"),
        (["tiny@production"], UsageError, "either"),
        (["tiny@production", "out.html", "--link"], UsageError, "either"),
    ],
)
def test_a_report_that_cannot_be_given_is_explained(registry, arguments, error, cause):
    with pytest.raises(error, match=cause):
        run("report", *arguments)


def test_a_folders_pages_are_linked_as_files(registry):
    assert "no release has judged" in run("show", f"tiny@{PUSHED}")
    trend = Path(registry.url, "models/tiny/nights/trend.html")
    assert run("report", "tiny@production", "--trend", "--link") == f"{trend.as_uri()}\n"


def test_pages_on_s3_open_in_a_browser(bucket):
    store = f"s3://{bucket.name}/a team"
    results = Registry(store).results("tiny", FIRST)
    results.write_page("1", "<h1>é</h1>")
    results.write("1", {})
    types = [stored.get()["ContentType"] for stored in bucket.objects.all()]
    assert types == ["text/html; charset=utf-8", "application/json"]

    bucket.put_object(Key=f"a team/{results.root}/2.html", Body="<h1>à</h1>".encode())  # as 0.3 stored it
    link = run("report", f"tiny@{FIRST}", "--link", "--store", store).strip()
    page = httpx.get(link, trust_env=False)
    assert (page.text, page.headers["content-type"]) == ("<h1>à</h1>", "text/html; charset=utf-8")
    assert "X-Amz-Expires=86400" in link
    assert Registry(store).storage.link(f"{results.root}/2.html") == link.partition("?")[0]
