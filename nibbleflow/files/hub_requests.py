"""Asks the hub, within limits of time, and turns its client's exceptions into errors that name a remedy."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from nibbleflow.errors import NibbleflowError, UnreachableError

log = logging.getLogger(__name__)
T = TypeVar("T")
REPLY_SECONDS = 30
MAX_PAUSES = 5
MAX_PAUSE_SECONDS = 600  # for all the pauses of one request; the hub's limits are for five minutes each
TOO_MANY_REQUESTS = 429
ACCESS_REMEDY = "a private or gated repository needs HF_TOKEN or --token"


def ask_hub(subject: str, request: Callable[[], T], part: str | None = None) -> T:
    """Make a request about `subject` or a part of it, and repeat it after each pause that the hub asks."""
    pauses: list[float] = []
    while True:
        try:
            return request()
        except errors.RevisionNotFoundError:
            raise NibbleflowError(f"The hub's {subject} has no such revision. Check --revision.") from None
        except Exception as error:  # the client's transport errors have no common base across its versions
            if getattr(error, "errno", None) and not isinstance(error, ConnectionError):
                raise  # the local disk
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            pause = _requested_pause(getattr(response, "headers", {}), status, len(pauses))
            if pause is None or len(pauses) == MAX_PAUSES:
                raise _explain(subject, part, status, error) from None
        pauses.append(pause)
        if sum(pauses) > MAX_PAUSE_SECONDS:
            # It is no UnreachableError, because a flow would try again before the time is up.
            raise NibbleflowError(
                f"The hub asks for a pause of {pause:.0f} s before it serves {subject} (HTTP {status}). "
                "Try again then, or use --offline if it is cached. With HF_TOKEN, its limits are higher."
            )
        log.warning("The hub answered HTTP %s for %s. Waiting %.0f s", status, subject, pause)
        time.sleep(pause)


def list_tree(repo_id: str, repo_type: str, commit: str) -> list[dict[str, Any]]:
    """List all that a commit holds. The client's own `list_repo_tree` has no time limit."""
    url = f"{constants.ENDPOINT}/api/{repo_type}s/{repo_id}/tree/{commit}?recursive=true"
    entries = []
    part = f"the list of files at commit {commit[:12]}"
    while url:
        page, url = ask_hub(f"{repo_type} {repo_id}", partial(_read_page, url), part)
        entries += page
    return entries


def _read_page(url: str) -> tuple[list[dict[str, Any]], str]:
    """Return one page of a listing, and the address of the next, which is empty after the last."""
    response = get_session().get(url, headers=build_hf_headers(), timeout=REPLY_SECONDS)
    hf_raise_for_status(response)
    return response.json(), response.links.get("next", {}).get("url", "")


def _requested_pause(headers: Mapping[str, str], status: int | None, num_pauses: int) -> float | None:
    """Return the seconds after which a request may be repeated, or None if it should not be."""
    if status not in (TOO_MANY_REQUESTS, 503):
        return None
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    if status != TOO_MANY_REQUESTS:
        return None
    reset = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 2.0**num_pauses


def _explain(subject: str, part: str | None, status: int | None, error: Exception) -> NibbleflowError:
    if part and status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
        return NibbleflowError(
            f"The hub does not have {part} of {subject} (HTTP 404). A mirror may hold only some commits "
            "and files. Check HF_ENDPOINT, or name another commit with --revision."
        )
    if status in (401, 403, 404):
        return NibbleflowError(f"The hub refused {subject} (HTTP {status}). Check the name; {ACCESS_REMEDY}.")
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
    return UnreachableError(
        f"The hub did not serve {subject} ({cause}). Try again, or use --offline if it is cached."
    )
