"""A version may hold named chat templates, which lie in a subfolder."""

import pytest

from nibbleflow.errors import CheckpointError
from nibbleflow.files.hashing import hash_files
from nibbleflow.registry.gc import GarbageCollector
from nibbleflow.registry.registry import Registry
from tests.support.faulty import random_version

TEMPLATE = "additional_chat_templates/tool_use.jinja"


def test_a_named_template_is_pushed_pulled_checked_and_collected(store, tmp_path):
    folder = tmp_path / "model"
    manifest = random_version(folder, 0)
    (folder / TEMPLATE).parent.mkdir()
    (folder / TEMPLATE).write_text("{{ tools }}")
    manifest.files.update(hash_files(folder, [TEMPLATE]))
    registry = Registry(store)
    prefix = f"models/m/versions/{manifest.version}"

    registry.push(folder, "m", manifest)
    registry.pull("m", manifest, tmp_path / "out")
    for copy in (tmp_path / "out", registry.checkout("m", manifest)):
        assert (copy / TEMPLATE).read_text() == "{{ tools }}"

    registry.storage.delete(f"{prefix}/{TEMPLATE}")
    with pytest.raises(CheckpointError, match=f"{TEMPLATE}: missing"):
        registry.require_complete("m", manifest)
    registry.push(folder, "m", manifest)
    registry.require_complete("m", manifest)

    (finding,) = GarbageCollector(registry, "m", keep=0, keep_days=0).run(dry_run=False)
    assert finding.size == manifest.size + len(manifest.to_bytes())
    assert registry.storage.folders("models/m/versions") == []
