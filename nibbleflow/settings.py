"""Reads folders and keys from the environment, and sets up logging. Importing this costs nothing."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PRODUCTION = "production"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def home() -> Path:
    """Return the folder that holds the default store, pulled checkpoints and work in progress."""
    return Path(os.environ.get("NIBBLEFLOW_HOME") or "~/.nibbleflow").expanduser().absolute()


def cache_folder() -> Path:
    """Return the folder in which compiled kernels and loaded tokenizers are cached."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nibbleflow"


def default_store() -> str:
    """Return the location of the store that is used when none is given."""
    return os.environ.get("NIBBLEFLOW_STORE") or str(home() / "store")


def api_key() -> str | None:
    """Return the engine's API key, if one is set."""
    return os.environ.get("NIBBLEFLOW_API_KEY") or None


def admin_key() -> str | None:
    """Return the key for the engine's admin routes, which defaults to the API key."""
    return os.environ.get("NIBBLEFLOW_ADMIN_API_KEY") or api_key()


@contextmanager
def work_folder() -> Iterator[Path]:
    """Yield a temporary folder under `home`, because the system's is often too small for a checkpoint."""
    (home() / "work").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=home() / "work") as folder:
        yield Path(folder)


def lock_folder(name: str) -> Path:
    """Return the folder by whose lock this host's processes take turns at one piece of work."""
    return home() / "locks" / name


def child_environment() -> dict[str, str]:
    """Return an environment in which a `python -P` child imports this nibbleflow, even from a checkout."""
    root = Path(__file__).parents[1]
    environment = dict(os.environ)
    if (root / "pyproject.toml").is_file():
        inherited = environment.get("PYTHONPATH")
        environment["PYTHONPATH"] = f"{root}{os.pathsep}{inherited}" if inherited else str(root)
    return environment


def hide_torch() -> None:
    """Keep transformers from importing torch in this process, so that it starts within a second."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def bypass_proxy_for_loopback() -> None:
    """Add loopback to NO_PROXY, which the HTTP clients of every library and child process read."""
    if not any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in list(os.environ)):
        return
    # Where both are set, libraries read the lower-case one.
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed.strip() == "*":
        return
    hosts = [host.strip() for host in listed.split(",") if host.strip()]
    with_loopback = ",".join(dict.fromkeys([*hosts, *LOOPBACK_HOSTS]))
    os.environ.update(no_proxy=with_loopback, NO_PROXY=with_loopback)


def log_to_stderr(level: int = logging.INFO) -> None:
    """Send nibbleflow's log to standard error, because standard output is kept for results."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("nibbleflow")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level)
