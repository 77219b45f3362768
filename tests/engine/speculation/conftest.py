import pytest

from nibbleflow.engine.speculation.governor import Governor


@pytest.fixture
def always_draft(monkeypatch):
    """Take the clock out of the decision."""
    monkeypatch.setattr(Governor, "allows_drafts", lambda *_: True)
