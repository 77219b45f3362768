"""How engines go back after a rollout is cancelled, in the 30 s before Prefect kills it."""

import threading
from contextlib import ExitStack, contextmanager

from nibbleflow.client import fleet
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.fleet import Replica
from nibbleflow.lifecycle.rollouts import move_back
from tests.support.scripted import serving

ALL_BACK = "Every engine is back on its old weights."


class ScriptedEngine:
    """Answers as nibbleflow's engine does. Its weights are named after their folder."""

    def __init__(self, before_reload=lambda: None):
        self.path = "old"
        self.polls_until_commit = 0  # of a reload to "new" that is under way
        self._before_reload = before_reload

    def __call__(self, route, body, _):
        if route == "/update_weights_from_disk":
            self._before_reload()
            self.path = body["model_path"]
        is_reloading = self.polls_until_commit > 0
        reply = dict.fromkeys(
            ("model_path", "tokenizer_path", "weight_version", "per_engine_checksum"), self.path
        )
        if is_reloading:
            self.polls_until_commit -= 1
            self.path = "old" if self.polls_until_commit else "new"
        return 200, reply | {"execution": {}, "reload": {"phase": "commit"} if is_reloading else None}


@contextmanager
def surveyed(engine):
    with serving(engine) as url, EngineClient(url) as client:
        yield Replica.survey(client, client)


def test_all_go_back_at_once():
    all_reloading = threading.Barrier(4, timeout=10)
    engines = [ScriptedEngine(all_reloading.wait) for _ in range(4)]
    with ExitStack() as stack:
        replicas = [stack.enter_context(surveyed(engine)) for engine in engines]
        for engine in engines:
            engine.path = "new"
        with surveyed(ScriptedEngine()) as gone:
            pass
        said = move_back([gone, *replicas], [])
    assert [engine.path for engine in engines] == ["old"] * 4
    assert said.startswith(f"{gone.client.url} could NOT be taken back") and said.count("could NOT") == 1


def test_a_reload_that_commits_after_the_cancellation_is_undone(monkeypatch):
    engine = ScriptedEngine()
    with surveyed(engine) as replica:
        engine.polls_until_commit = 3
        assert move_back([replica], []) == ALL_BACK
        assert (engine.path, engine.polls_until_commit) == ("old", 0)

        monkeypatch.setattr(fleet, "ABANDONED_RELOAD_SECONDS", 0)
        engine.polls_until_commit = 99
        assert "still under way" in move_back([replica], [])
