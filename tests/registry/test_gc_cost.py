"""gc's work grows in proportion to the number of versions."""

from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from tests.support.faulty import push_versions


class CountingStorage:
    """Counts a storage's requests, and the entries that its listings return."""

    def __init__(self, storage):
        self._storage = storage
        self.cost = 0

    def __getattr__(self, name):
        def counted(*arguments, **options):
            reply = getattr(self._storage, name)(*arguments, **options)
            self.cost += 1 + (len(reply) if isinstance(reply, list | dict) else 0)
            return reply

        return counted


def cost_of_gc(folder, num_versions):
    folder.mkdir()
    registry = Registry(str(folder / "store"))
    aliases = registry.aliases("m")
    move = None
    for version in push_versions(registry, folder, num_versions):
        move = aliases.move("production", version, move, "a test", None)
    registry.storage = CountingStorage(registry.storage)
    findings = GarbageCollector(registry, "m", keep=0, keep_days=0).run(dry_run=False)
    assert [finding.version for finding in findings if finding.kept_because] == [move.version]
    return registry.storage.cost


def test_ten_times_the_versions_cost_ten_times_the_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    assert cost_of_gc(tmp_path / "many", 200) < 11 * cost_of_gc(tmp_path / "few", 20)


def test_a_promotion_during_gc_is_still_seen(tmp_path, monkeypatch):
    registry = Registry(str(tmp_path / "store"))
    first, second, third, current = sorted(push_versions(registry, tmp_path, 4))
    promote(registry, "m", current, "production", "a test")
    delete = registry.storage.delete

    def promote_meanwhile(key):
        if key.endswith(f"{first}/nibbleflow.json"):
            promote(Registry(registry.url), "m", second, "production", "a known alias")
            promote(Registry(registry.url), "m", third, "staging", "a new alias")
        delete(key)

    monkeypatch.setattr(registry.storage, "delete", promote_meanwhile)
    GarbageCollector(registry, "m", keep=0, keep_days=0).run(dry_run=False)
    assert [manifest.version for manifest in registry.versions("m")] == [second, third, current]
