"""A release and its nights on the engine that will serve the model, played by stand-ins."""

import pytest

from nibbleflow.errors import UsageError
from nibbleflow.flows.nightly import nightly
from nibbleflow.flows.release import release
from tests.support.peers import StandIn
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT


def test_a_peer_is_restarted_and_only_its_own_results_are_reused(prefect, hub, tiny, tmp_path):
    sglang = StandIn(tmp_path / "sglang", "sglang")
    vllm = StandIn(tmp_path / "vllm", "vllm")
    where = {"store": str(tmp_path / "store"), "device": "cpu"}
    dataset = str(write_jsonl(tmp_path / "q.jsonl", sums(0, 4)))
    options = where | {
        "recipe": "max",
        "weight_only": True,
        "dataset": dataset,
        "num_shots": 0,
        "margin": 100,
    }
    with pytest.raises(UsageError, match="no package vllm"):  # and not that the hub has no such model
        release("owner/m", "m", **options, **sglang.options(engine="vllm"))

    hub.publish("owner/m", tiny())
    first = release("owner/m", "m", **options, **sglang.options(engine_arg=["--dtype=half"])).result
    assert first.source.engine == first.candidate.engine == "SGLang 0.5.17; 1 x cpu; --dtype=half"
    assert first.verdict.kl == pytest.approx(0, abs=1e-6)
    assert len(sglang.launches) == 2

    # Upstream is released on the same engine. Production's result is reused, so it is not even started.
    hub.publish("owner/m", tiny(seed=1))
    (night,) = nightly("m", **where)
    assert night.outcome == "ok"
    assert night.upstream.startswith("released")
    assert "differ" not in night.reason
    assert len(sglang.launches) == 2 + 2 + 1

    # Another engine reuses nothing, and does not inherit the first one's arguments.
    hub.publish("owner/m", tiny(seed=2))
    (night,) = nightly("m", **where, **vllm.options())
    assert night.outcome == "ok"
    assert [launch["dtype"] for launch in vllm.launches] == [None] * (3 + 1)
    assert not sglang.survivors + vllm.survivors
