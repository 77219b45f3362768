"""Whatever dies or races, an alias never names a broken version, and a rerun completes."""

import random
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.registry import marks
from nibbleflow.registry.aliases import AliasMovedError
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from nibbleflow.registry.storage.location import open_storage
from tests.support.faulty import killed_at, proxy_to, random_version, run_operation
from tests.support.scripted import serving

KILLS = {"folder": 50, "s3": 20}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr(marks, "CLAIM_SECONDS", 1.5)


@pytest.fixture
def atomic_store(store):
    if store.startswith("s3") and not shutil.which("minio"):
        pytest.skip("moto's conditional writes are not atomic; install MinIO")
    return store


def assert_intact(registry, out):
    """Pull every version that can be seen, which includes whatever an alias names, and list them."""
    versions = registry.versions("m")
    for move in filter(None, [registry.aliases("m").current("production")]):
        assert move.version in [manifest.version for manifest in versions]
    for manifest in versions:
        registry.pull("m", manifest, out)
        shutil.rmtree(out)
    return [manifest.version for manifest in versions]


def test_sigkill_at_seeded_points(store, tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "PIN_SECONDS", 0)  # as a day later, so that gc has work after a killed push
    rng = random.Random(0)
    registry = Registry(store)
    steps = {}
    kills = 0
    min_kills = KILLS["s3" if store.startswith("s3") else "folder"]
    for iteration in range(99):
        manifest = random_version(
            folder := tmp_path / str(iteration), iteration, megabytes=17 * (iteration % 4 == 1)
        )
        for operation in ("push", "promote", "gc"):
            arguments = operation, store, folder, manifest
            # Each operation first runs to its end, which counts its steps.
            killed, begun = killed_at(
                rng.randint(1, steps[operation]) if steps.get(operation) else 0, *arguments
            )
            if not killed:
                steps[operation] = begun if iteration > 0 else 0
            kills = kills + killed
            assert_intact(registry, tmp_path / "out")
            run_operation(*arguments)
        assert assert_intact(registry, tmp_path / "out") == [manifest.version]
        assert registry.storage.files(f"models/m/versions/{manifest.version}").keys() == {
            *manifest.files,
            "nibbleflow.json",
        }
        if kills >= min_kills:
            break
    assert kills >= min_kills and len(registry.aliases("m").history()) == iteration + 1


def test_s3_that_drops_connections_and_answers_500_and_503(bucket, s3_server, tmp_path, monkeypatch):
    rng = random.Random(0)
    store = f"s3://{bucket.name}"
    faults = []
    registry = Registry(store)

    def choose_fault(*_):
        faults.append(rng.choice([500, 503, "before", "after", "half"]) if rng.random() < 0.4 else None)
        return faults[-1]

    monkeypatch.setattr(marks, "PIN_SECONDS", 0)
    with proxy_to(s3_server, choose_fault) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        for iteration in range(4):
            manifest = random_version(
                folder := tmp_path / str(iteration), iteration, megabytes=17 * (iteration % 2)
            )
            for operation in ("push", "promote", "gc", "pull"):
                for _ in range(20):
                    with suppress(UnreachableError):
                        if operation == "pull":
                            Registry(store).pull("m", manifest, tmp_path / f"out{iteration}")
                        else:
                            run_operation(operation, store, folder, manifest)
                        break
                    assert_intact(registry, tmp_path / "out")
            assert (tmp_path / f"out{iteration}" / "a.bin").exists()
            assert assert_intact(registry, tmp_path / "out") == [manifest.version]
    assert len(set(faults)) == 6 and len(registry.aliases("m").history()) == 4


def test_a_404_that_lost_its_body_may_be_tried_again(monkeypatch):
    with serving(lambda *_: (404, None)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(UnreachableError, match="404"):
            open_storage("s3://bucket").read("key")


def test_transfers_resume_and_send_nothing_twice(bucket, s3_server, tmp_path, monkeypatch):
    manifest = random_version(tmp_path / "a", 0, 40)
    store = f"s3://{bucket.name}"
    parts = []
    down = True

    def choose_fault(method, path, size):
        if size > 1 << 20 or (method == "GET" and path.endswith("one.bin")):
            parts.append(path)
            return 503 if down and len(parts) > 2 else None
        return None

    with proxy_to(s3_server, choose_fault) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        registry = Registry(store)
        for transfer in (
            lambda: registry.push(tmp_path / "a", "m", manifest),
            lambda: registry.pull("m", manifest, tmp_path / "b"),
        ):
            parts.clear()
            down = True
            with pytest.raises(UnreachableError):
                transfer()
            parts.clear()
            down = False
            transfer()
            assert len(parts) == 1
        parts.clear()
        registry.push(tmp_path / "a", "m", manifest)
        other = random_version(tmp_path / "c", 1)
        shutil.copy(tmp_path / "a" / "big one.bin", tmp_path / "c")
        other.files["big one.bin"] = manifest.files["big one.bin"]
        registry.push(tmp_path / "c", "m", other)
        assert not parts and len(assert_intact(registry, tmp_path / "out")) == 2


def test_a_disk_that_takes_no_more(tmp_path):
    store = str(tmp_path / "store")
    manifest = random_version(tmp_path / "a", 0, 3)
    registry = Registry(store)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_bytes, operation in ((1 << 20, "push"), (9, "promote"), (1 << 20, "pull")):

        def run(operation=operation):
            if operation == "pull":
                return registry.pull("m", manifest, tmp_path / "b")
            return run_operation(operation, store, tmp_path / "a", manifest)

        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                run()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert_intact(registry, tmp_path / "out")
        assert not list(tmp_path.rglob("*partial*"))
        run()
    assert registry.resolve("m", "production") == manifest


def test_sixteen_racing_promotions_from_one_base(atomic_store, tmp_path):
    registry = Registry(atomic_store)
    versions = []
    for seed in range(17):
        registry.push(tmp_path / str(seed), "m", manifest := random_version(tmp_path / str(seed), seed))
        versions.append(manifest.version)
        registry.results("m", manifest.version).write(
            "1", {"verdict": {"outcome": "pass"}, "reload": {"production": versions[0]}}
        )
    base = promote(registry, "m", versions[0], "production")
    with ThreadPoolExecutor(16) as pool:
        moves = [pool.submit(promote, registry, "m", version, "production") for version in versions[1:]]
    (winner,) = (move.result() for move in moves if not move.exception())
    assert registry.aliases("m").history() == [base, winner]
    assert sum(type(move.exception()) in (NibbleflowError, AliasMovedError) for move in moves) == 15


def test_gc_beside_pushes_and_promotions(atomic_store, tmp_path):
    registry = Registry(atomic_store)
    done = False
    promoted = 0
    manifests = [random_version(tmp_path / str(seed), seed) for seed in range(2)]

    def collect():
        removed = 0
        while not done:
            removed += sum(
                not finding.kept_because
                for finding in GarbageCollector(registry, "m", 0, 0).run(dry_run=False)
            )
        return removed

    with ThreadPoolExecutor(1) as pool:
        collecting = pool.submit(collect)
        try:
            for iteration in range(16):
                registry.push(tmp_path / str(iteration % 2), "m", manifest := manifests[iteration % 2])
                try:
                    promote(registry, "m", manifest.version, "production", "test")
                    promoted += 1
                except NibbleflowError as error:  # with no grace at all, gc may come between the two
                    assert "is not in the store" in str(error)
                if move := registry.aliases("m").current("production"):
                    registry.pull("m", registry.resolve("m", move.version), tmp_path / f"out{iteration}")
                time.sleep(0.3 * (iteration % 4 == 0))  # or gc would always find a pin, and give way
        finally:
            done = True
    assert collecting.result() and promoted
