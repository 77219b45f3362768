"""Fetches a commit of a hub repository into the standard cache, checking each file against the hub's hash."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from nibbleflow.errors import CheckpointError, Fault, NibbleflowError, UnreachableError, UsageError
from nibbleflow.files.atomic import write_to_cache
from nibbleflow.files.hub_requests import ACCESS_REMEDY, REPLY_SECONDS, ask_hub, list_tree
from nibbleflow.files.small import why_unreadable
from nibbleflow.options.common import HubOptions
from nibbleflow.progress import BYTES, Advance, show_progress
from nibbleflow.settings import bypass_proxy_for_loopback

log = logging.getLogger(__name__)
T = TypeVar("T")
COMMIT = re.compile(r"[0-9a-f]{40}")
HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
PARALLEL_FILES = 8


class HubFile(BaseModel):
    """A file's size and hashes, as the hub lists them."""

    size: int | None = None
    blob_id: str
    lfs_sha256: str | None = None


class Listing(BaseModel):
    """A commit's files, in the schema of huggingface_hub's trees/<commit>.json so that it can be read too."""

    format_version: Literal[1] = 1
    files: dict[str, HubFile]
    has_subfolders: bool = False  # an earlier nibbleflow listed only the top of a model's repository

    @property
    def has_hashes(self) -> bool:
        """Whether every file can be checked. Without access to a gated repository, hashes are asterisks."""
        return all(HASH.fullmatch(file.lfs_sha256 or file.blob_id) for file in self.files.values())


class HubRepository:
    """One commit of a repository on the Hugging Face hub, and its snapshot in the local cache."""

    def __init__(self, repo_id: str, options: HubOptions, repo_type: str = "model") -> None:
        try:
            validate_repo_id(repo_id)
        except ValueError:
            raise UsageError(f"{repo_id!r} is neither a folder nor a hub id such as OWNER/MODEL.") from None
        bypass_proxy_for_loopback()
        self.repo_id = repo_id
        self._repo_type = repo_type
        self._offline = options.offline or constants.HF_HUB_OFFLINE
        self.cache = Path(options.cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()
        self._root = self.cache / repo_folder_name(repo_id=repo_id, repo_type=repo_type)
        self.commit = self._resolve(options.revision or "main")
        self.folder = self._root / "snapshots" / self.commit
        self._own_listing = self._root / ".nibbleflow" / f"{self.commit}.json"
        self.files = self._load_listing().files
        self.fetched: list[str] = []

    def ensure(self, names: Iterable[str]) -> None:
        """Download those of `names` that are absent or damaged, and no others."""
        faults = self._find_mendable_faults(names)
        if not faults:
            return
        for fault in faults:
            if fault.problem != "missing":
                log.warning("%s; fetching it again", fault)
        size = sum(self.files[fault.subject].size or 0 for fault in faults)
        log.info("Downloading %d file(s), %.1f MB, from %s", len(faults), size / 1e6, self.repo_id)
        faulty_names = [fault.subject for fault in faults]
        with show_progress("Downloading", size, BYTES) as advance, ThreadPoolExecutor(PARALLEL_FILES) as pool:
            list(pool.map(partial(self._download, advance=advance), faulty_names))
        if self._find_faults(faulty_names):
            self.files = self._fetch_listing().files  # or a damaged listing in the cache would fail every run
            if faults := self._find_faults(faulty_names):
                remedy = "The download itself is damaged. Check proxies and mirrors."
                raise CheckpointError(self._title, faults, remedy)
        self.fetched += faulty_names

    def bytes_to_fetch(self, names: Iterable[str]) -> int:
        """Return how much `ensure` would download, and raise where it could not."""
        return sum(self.files[fault.subject].size or 0 for fault in self._find_mendable_faults(names))

    @property
    def _title(self) -> str:
        return f"The snapshot of {self.repo_id} at {self.commit[:12]}"

    def _find_mendable_faults(self, names: Iterable[str]) -> list[Fault]:
        """List the files that are absent or damaged. Raise CheckpointError if one cannot be downloaded."""
        faults = self._find_faults(names)
        if faults and self._offline:
            raise CheckpointError(self._title, faults, "Run again online to fetch what is bad.")
        if unlisted := [fault for fault in faults if fault.subject not in self.files]:
            raise CheckpointError(self._title, unlisted, "The hub does not have these files either.")
        return faults

    def _resolve(self, revision: str) -> str:
        """Return the commit that a branch, tag or commit names."""
        if COMMIT.fullmatch(revision):
            return revision
        if revision.startswith("/") or ".." in revision:
            raise UsageError(f"{revision!r} is not a branch, tag or commit.")
        reference = self._root / "refs" / revision
        if self._offline:
            commit = reference.read_text(errors="replace").strip() if reference.is_file() else ""
            if COMMIT.fullmatch(commit):
                return commit
            raise self._not_cached(revision)
        info = self._ask(
            lambda: HfApi().repo_info(
                self.repo_id, revision=revision, repo_type=self._repo_type, timeout=REPLY_SECONDS
            )
        )
        commit = info.sha or ""
        if not COMMIT.fullmatch(commit):
            raise NibbleflowError(f"The hub named no commit for {self.repo_id} at {revision}.")
        # Moved before any download, so that a partial snapshot is never taken for the older, whole one.
        write_to_cache(reference, commit.encode())
        return commit

    def _load_listing(self) -> Listing:
        """Return the commit's file listing, from the cache if it is there."""
        own = _read_listing(self._own_listing)
        if own and own.has_subfolders:
            return own
        if hub_clients := _read_listing(self._root / "trees" / f"{self.commit}.json"):
            return hub_clients
        if self._offline:
            return own or self._listing_from_links()
        try:
            return self._fetch_listing()
        except UnreachableError as error:
            if not own:
                raise
            log.warning("%s An earlier listing is used, which may lack the files in subfolders.", error)
            return own

    def _fetch_listing(self) -> Listing:
        """Ask the hub for the commit's files, and keep the listing in the cache."""
        try:
            files = {
                entry["path"]: HubFile(
                    size=entry["size"], blob_id=entry["oid"], lfs_sha256=(entry.get("lfs") or {}).get("oid")
                )
                for entry in list_tree(self.repo_id, self._repo_type, self.commit)
                if entry["type"] == "file"
            }
        except (KeyError, TypeError, ValidationError):
            raise NibbleflowError(
                f"The listing of {self.repo_id} is not in the hub's format. Check proxies and HF_ENDPOINT."
            ) from None
        listing = Listing(files=files, has_subfolders=True)
        if not listing.has_hashes:
            raise NibbleflowError(f"The hub withholds the hashes of {self.repo_id}: {ACCESS_REMEDY}.")
        write_to_cache(self._own_listing, listing.model_dump_json().encode())
        return listing

    def _listing_from_links(self) -> Listing:
        """Rebuild the listing of an older cache, which kept none but names each blob by its hash."""
        if not self.folder.is_dir():
            raise self._not_cached(self.commit)
        files = {}
        for path in self.folder.rglob("*"):
            if path.is_dir():
                continue
            digest = path.readlink().name if path.is_symlink() else ""
            if not HASH.fullmatch(digest):
                what = "its file" if self._repo_type == "dataset" else "the folder"
                raise NibbleflowError(
                    f"The cache holds plain files, with no hashes to check them by. To use {self.repo_id} "
                    f"without that check, give the path of {what} instead of its name: {self.folder}"
                )
            name = path.relative_to(self.folder).as_posix()
            files[name] = HubFile(blob_id=digest, lfs_sha256=digest if len(digest) == 64 else None)
        return Listing(files=files)

    def _not_cached(self, revision: str) -> NibbleflowError:
        return NibbleflowError(
            f"{self.repo_id} at {revision} is not in {self.cache}. Run once online, "
            "or copy its files to this host and give their path."
        )

    def _find_faults(self, names: Iterable[str]) -> list[Fault]:
        name_list = list(names)
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            problems = zip(name_list, pool.map(self._check_file, name_list), strict=True)
            return [Fault(name, problem) for name, problem in problems if problem]

    def _check_file(self, name: str) -> str | None:
        """Say what is wrong with a cached file, or return None if it is the hub's."""
        path = self.folder / name
        if problem := why_unreadable(path):
            return problem
        expected = self.files.get(name)
        if expected is None:
            return "not part of this commit"
        size = path.stat().st_size
        if expected.size not in (None, size):
            return f"{size:,} bytes, but the hub's file has {expected.size:,}"
        digest = hashlib.sha256() if expected.lfs_sha256 else hashlib.sha1(b"blob %d\0" % size)
        with path.open("rb") as file:
            actual = hashlib.file_digest(file, lambda: digest).hexdigest()
        return None if actual == (expected.lfs_sha256 or expected.blob_id) else "its hash is not the hub's"

    def _download(self, name: str, advance: Advance) -> None:
        """Download a file, replacing a damaged copy or blob."""
        bar_class = _counting_bar(advance)

        def download(force: bool) -> None:
            self._ask(
                lambda: hf_hub_download(
                    self.repo_id,
                    name,
                    repo_type=self._repo_type,
                    revision=self.commit,
                    cache_dir=self.cache,
                    force_download=force,
                    tqdm_class=bar_class,
                ),
                name,
            )

        hub_file = self.files[name]
        had_blob = (self._root / "blobs" / (hub_file.lfs_sha256 or hub_file.blob_id)).exists()
        damaged = (self.folder / name).exists()
        (self.folder / name).unlink(missing_ok=True)
        download(force=damaged)
        if had_blob and not damaged and self._check_file(name):  # a damaged blob was only linked again
            download(force=True)

    def _ask(self, request: Callable[[], T], part: str | None = None) -> T:
        return ask_hub(f"{self._repo_type} {self.repo_id}", request, part)


def _counting_bar(advance: Advance) -> type:
    """Return a class for the hub client's bars of one file, which draws nothing and counts each byte once.

    The client makes a new bar for each attempt, and two at once for a file that comes through Xet.
    """
    counted = 0

    class CountingBar(tqdm):  # type: ignore[misc]
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})

        def update(self, n: int = 1) -> None:
            nonlocal counted
            self.n += n
            advance(max(0, self.n - counted))
            counted = max(counted, self.n)

    return CountingBar


def _read_listing(path: Path) -> Listing | None:
    """Return a cached listing, or None if it is missing, damaged, of a later format or without hashes."""
    try:
        listing = Listing.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
    return listing if listing.has_hashes else None
