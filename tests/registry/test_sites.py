"""Stores whose server, rights or network are not the usual ones."""

import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3
import pytest

from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.registry import marks
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from tests.support.faulty import S3Error, proxy_to, push_versions, random_version
from tests.support.services import cli, proxy_for_everything

NOBODY = 65534
PARTS = 3  # of a file of 40 MB


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


@pytest.fixture
def grant(bucket, s3_server, monkeypatch):
    """Return a function that switches to keys with the documented policy, less some actions."""
    if not shutil.which("minio"):
        pytest.skip("moto enforces no policy; install MinIO")
    page = (Path(__file__).parents[2] / "docs/store.md").read_text()
    documented = re.search(r"```json\n(.*?)```", page, re.DOTALL)[1]
    sts = boto3.client("sts", endpoint_url=s3_server)

    def switch(*withheld):
        policy = json.loads(documented.replace("BUCKET", bucket.name).replace("PREFIX", "team"))
        for statement in policy["Statement"]:
            statement["Action"] = [action for action in statement["Action"] if action not in withheld]
        policy["Statement"] = [statement for statement in policy["Statement"] if statement["Action"]]
        role = {"RoleArn": "arn:aws:iam::123456789012:role/any", "RoleSessionName": "test"}
        keys = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
        return f"s3://{bucket.name}/team"

    return switch


@contextmanager
def without_root():
    """Root may write anywhere, so be another user meanwhile."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_server_that_ignores_if_none_match_is_refused(bucket, s3_server, tmp_path, monkeypatch):
    store = f"s3://{bucket.name}"
    (version,) = push_versions(Registry(store), tmp_path, 1)
    before = [entry.key for entry in bucket.objects.all()]
    with proxy_to(s3_server, ignored_header="If-None-Match") as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        registry = Registry(store)
        with pytest.raises(NibbleflowError, match="does not honour If-None-Match"):
            promote(registry, "m", version, "production", "a test")
        with pytest.raises(NibbleflowError, match="does not honour If-None-Match"):
            registry.push(tmp_path / "other", "m", random_version(tmp_path / "other", 9))
        registry.pull("m", registry.resolve("m", version), tmp_path / "out")  # reading is safe
    assert [entry.key for entry in bucket.objects.all()] == before


def test_a_sound_server_is_probed_once(bucket, s3_server, tmp_path, monkeypatch):
    store = f"s3://{bucket.name}"
    versions = push_versions(Registry(store), tmp_path, 3)
    paths = set()
    with proxy_to(s3_server, lambda method, path, size: paths.add(path)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        for version in versions:
            promote(Registry(store), "m", version, "production", "a test")
    assert sum(".probe-" in path for path in paths) == 1


@pytest.mark.parametrize("error", [S3Error(400, "ExpiredToken"), S3Error(403, "InvalidAccessKeyId")])
def test_a_pull_keeps_what_arrived_before_the_keys_expired(bucket, s3_server, tmp_path, monkeypatch, error):
    store = f"s3://{bucket.name}"
    manifest = random_version(tmp_path / "a", 0, 40)
    Registry(store).push(tmp_path / "a", "m", manifest)
    parts = []
    are_keys_old = True

    def expire(method, path, size):
        if path.endswith("one.bin"):
            parts.append(path)
            return error if are_keys_old and len(parts) >= PARTS else None
        return None

    with proxy_to(s3_server, expire) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(NibbleflowError, match=r"credentials .* expired.*Renew"):
            Registry(store).pull("m", manifest, tmp_path / "b")
        are_keys_old = False
        parts.clear()
        Registry(store).pull("m", manifest, tmp_path / "b")
    assert len(parts) == 1
    assert (tmp_path / "b/big one.bin").read_bytes() == (tmp_path / "a/big one.bin").read_bytes()


@pytest.mark.parametrize(
    ("withheld", "parts_sent_again"),
    [((), 1), (("s3:ListMultipartUploadParts", "s3:AbortMultipartUpload"), PARTS)],
)
def test_an_interrupted_push_ends_with_or_without_the_right_to_list_parts(
    grant, s3_server, tmp_path, monkeypatch, withheld, parts_sent_again
):
    store = grant(*withheld)
    manifest = random_version(tmp_path / "a", 0, 40)
    parts = []
    is_down = True

    def interrupt(method, path, size):
        if size > 1 << 20:
            parts.append(path)
            return 503 if is_down and len(parts) >= PARTS else None
        return None

    with proxy_to(s3_server, interrupt) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(UnreachableError):
            Registry(store).push(tmp_path / "a", "m", manifest)
        is_down = False
        parts.clear()
        registry = Registry(store)
        registry.push(tmp_path / "a", "m", manifest)
        assert len(parts) == parts_sent_again

        registry.pull("m", manifest, tmp_path / "b")
        (other,) = push_versions(registry, tmp_path, 1)
        promote(registry, "m", other, "production", "a test")
        monkeypatch.setattr(marks, "PIN_SECONDS", 0)
        GarbageCollector(registry, "m", keep=0, keep_days=0).run(dry_run=False)
        assert [manifest.version for manifest in registry.versions("m")] == [other]
        assert registry.storage.keeps_deleted() is False


def test_a_read_only_bucket_is_named_as_such(grant):
    with pytest.raises(NibbleflowError, match=r"cannot be written.*AccessDenied"):
        Registry(grant("s3:PutObject")).require_writable("m")


@pytest.mark.parametrize("read_only", ["", "models/m/aliases"])
def test_a_read_only_folder_is_named_as_such(read_only):
    with without_root(), tempfile.TemporaryDirectory() as store:
        Path(store, read_only).mkdir(parents=True, exist_ok=True)
        Registry(store).require_writable("m")
        Path(store, read_only).chmod(0o555)
        with pytest.raises(NibbleflowError, match=f"cannot be written at {Path(store, read_only)} "):
            Registry(store).require_writable("m")


def test_gc_says_that_a_versioned_bucket_frees_nothing(bucket, tmp_path):
    store = f"s3://{bucket.name}"
    bucket.Versioning().enable()
    push_versions(Registry(store), tmp_path, 1)
    assert "no room is freed" in cli("gc", "--store", store, "--keep-days", 0, "--dry-run")
    collected = cli("gc", "--store", store, "--keep-days", 0, "--json")
    assert len(collected["removed"]) == 1 and collected["bytes"] == 0
    assert "versioned" in collected["warning"]
    assert sum(version.size or 0 for version in bucket.object_versions.all()) > 1000


def test_versioning_is_unknown_without_the_right_to_ask(grant):
    assert Registry(grant("s3:GetBucketVersioning")).storage.keeps_deleted() is None


def test_a_store_on_loopback_is_reached_past_a_proxy(bucket, tmp_path):
    with proxy_for_everything() as proxied:
        registry = Registry(f"s3://{bucket.name}")
        versions = push_versions(registry, tmp_path, 1)
        assert [manifest.version for manifest in registry.versions("m")] == versions
        assert os.environ["no_proxy"].startswith("listed.invalid,")
    assert not proxied
