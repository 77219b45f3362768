"""Creates a model's repository on the hub, and changes its files in one commit."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_token,
)
from huggingface_hub.utils import disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]

from nibbleflow.errors import NibbleflowError, UnreachableError, UsageError
from nibbleflow.files.hub import HubFile, HubRepository
from nibbleflow.files.hub_requests import REPLY_SECONDS, TOO_MANY_REQUESTS
from nibbleflow.options.common import HubOptions
from nibbleflow.progress import BYTES, has_terminal, show_progress
from nibbleflow.settings import bypass_proxy_for_loopback

TOKEN_REMEDY = "Give a token that may write, in HF_TOKEN or with --token, or run `hf auth login`."
REMEDIES = {
    401: f"It does not accept the token. {TOKEN_REMEDY}",
    403: "Check the owner's name, that the token may write there, and that the account has room left.",
    404: "Check the owner's name, and that HF_ENDPOINT is not a read-only mirror.",
    412: "Somebody else has changed the repository meanwhile. Run the command again.",
}


def is_hub_id(text: str) -> bool:
    """Say whether a text has the form of a repository's name."""
    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


def require_token() -> str:
    """Return the hub token, or raise if there is none or the hub may not be asked."""
    if constants.HF_HUB_OFFLINE:
        raise NibbleflowError("Nothing can be published while HF_HUB_OFFLINE is set.")
    if token := get_token():
        return token
    raise NibbleflowError(f"Publishing needs a hub token. {TOKEN_REMEDY}")


def check_repo_id(repo_id: str) -> None:
    """Raise UsageError unless a repository is named in full."""
    if "/" not in repo_id or not is_hub_id(repo_id):
        raise UsageError(f"{repo_id!r} is not the name of a hub repository. Write it as OWNER/MODEL.")


class WritableRepository:
    """The main branch of a model's repository, which is created if it does not exist."""

    def __init__(self, repo_id: str, private: bool) -> None:
        bypass_proxy_for_loopback()
        self.repo_id = repo_id
        self._token = require_token()
        self._api = HfApi(token=self._token)
        self.url = f"{self._api.endpoint}/{repo_id}"
        with self._explaining_errors("create"):
            self._api.create_repo(repo_id, private=private, exist_ok=True)
            info = self._api.repo_info(repo_id, timeout=REPLY_SECONDS)
        self.is_private = bool(info.private)
        self.head = info.sha
        self._snapshot = self._open(self.head) if self.head else None
        self.files = set(self._snapshot.files if self._snapshot else ())

    def read(self, name: str) -> bytes | None:
        """Return a file as it was before the commit, or None if there was none."""
        if self._snapshot is None or name not in self.files:
            return None
        self._snapshot.ensure([name])
        return (self._snapshot.folder / name).read_bytes()

    def commit(self, files: Mapping[str, Path | bytes], deletions: Iterable[str], message: str) -> str:
        """Add and delete files, unless the branch has moved since it was read, and return the new head.

        The hub's client makes no commit if nothing would change.
        """
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        size = sum(addition.upload_info.size for addition in additions)
        # The client would write its own bars into a log too.
        client_bars = nullcontext() if has_terminal() else disable_progress_bars()
        with (
            self._explaining_errors("write to"),
            client_bars,
            show_progress("Uploading", size, BYTES) as advance,
        ):
            for addition in additions:
                self._api.preupload_lfs_files(self.repo_id, [addition], free_memory=False)
                advance(addition.upload_info.size)
            operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, deletions)]
            commit = self._api.create_commit(
                self.repo_id, operations, commit_message=message, parent_commit=self.head
            ).oid
        listing = self._open(commit).files
        if lost := [
            item.path_in_repo for item in additions if not _holds(listing.get(item.path_in_repo), item)
        ]:
            raise NibbleflowError(
                f"The commit {commit[:12]} of {self.repo_id} lacks {', '.join(lost)} as it was sent. "
                "Check whether the repository's .gitignore leaves files out, and publish again."
            )
        return commit

    def _open(self, commit: str) -> HubRepository:
        return HubRepository(self.repo_id, HubOptions(revision=commit))

    @contextmanager
    def _explaining_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's transport errors have no common base across its versions
            if getattr(error, "errno", None) and not isinstance(error, ConnectionError):
                raise  # the local disk
            raise self._explain(action, error) from None

    def _explain(self, action: str, error: Exception) -> NibbleflowError:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        status = getattr(response, "status_code", None)
        details = " ".join(str(error).replace(self._token, "TOKEN").split())
        if status is None or status == TOO_MANY_REQUESTS or status >= 500:
            cause = f"HTTP {status}" if status else f"{type(error).__name__}: {details}"
            return UnreachableError(
                f"The hub at {self._api.endpoint} did not answer for {self.repo_id} ({cause}). "
                "Run the command again. Large files that have arrived are not sent twice."
            )
        refusal = f"The hub refused to {action} {self.repo_id} (HTTP {status})."
        return NibbleflowError(f"{refusal} {REMEDIES.get(status, details)}")


def _holds(listed: HubFile | None, addition: CommitOperationAdd) -> bool:
    """Say whether the hub lists the content that was sent."""
    if listed is None or listed.size != addition.upload_info.size:
        return False
    with addition.as_file() as file:
        if listed.lfs_sha256:
            return listed.lfs_sha256 == addition.upload_info.sha256.hex()
        return listed.blob_id == hashlib.sha1(b"blob %d\0" % listed.size + file.read()).hexdigest()
