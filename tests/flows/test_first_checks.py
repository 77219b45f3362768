"""What a release refuses before it fetches any weights."""

import pytest

from nibbleflow.errors import NibbleflowError
from nibbleflow.flows.release import release
from tests.support.faulty import S3Error, proxy_to
from tests.support.questions import sums, write_jsonl
from tests.support.services import WITH_PREFECT

pytestmark = WITH_PREFECT


def test_a_read_only_store(prefect, hub, bucket, s3_server, tiny, monkeypatch):
    hub.publish("owner/m", tiny())

    def refuse_writes(method, path, size):
        return S3Error(403, "AccessDenied") if method == "PUT" else None

    with proxy_to(s3_server, refuse_writes) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(NibbleflowError, match="The store cannot be written"):
            release("owner/m", "m", store=f"s3://{bucket.name}", dataset="word-problems", device="cpu")
    assert hub.requests == []


@pytest.mark.parametrize(("family", "protocol"), [("llama", "completion"), ("mistral", "chat")])
def test_questions_longer_than_the_context(prefect, hub, tiny, tmp_path, family, protocol):
    hub.publish("owner/m", tiny(family))
    rows = [*sums(0, 3), {"question": "x" * 1000 + " 1 + 1?", "answer": "#### 2"}]
    asked = {"dataset": str(write_jsonl(tmp_path / "q.jsonl", rows)), "num_shots": 0, "max_new_tokens": 30}
    with pytest.raises(NibbleflowError, match=r"1 of the 4 questions .* is 1,024 tokens. Question 4 "):
        release("owner/m", "m", store=str(tmp_path / "store"), protocol=protocol, device="cpu", **asked)
    assert "model.safetensors" not in hub.downloads
