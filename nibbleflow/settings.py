"""What nibbleflow takes from its environment: folders, keys and logging. Importing this costs nothing."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PRODUCTION = "production"


def home() -> Path:
    """Holds the default store, pulled checkpoints and work in progress."""
    return Path(os.environ.get("NIBBLEFLOW_HOME") or "~/.nibbleflow").expanduser().absolute()


def kernel_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "nibbleflow"


def default_store() -> str:
    return os.environ.get("NIBBLEFLOW_STORE") or str(home() / "store")


def api_key() -> str | None:
    return os.environ.get("NIBBLEFLOW_API_KEY") or None


def admin_key() -> str | None:
    return os.environ.get("NIBBLEFLOW_ADMIN_API_KEY") or api_key()


@contextmanager
def work_folder() -> Iterator[Path]:
    """Under `home`, because the system's temporary folder is often too small for a checkpoint."""
    (home() / "work").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=home() / "work") as folder:
        yield Path(folder)


def child_environment() -> dict[str, str]:
    """For a child that runs with `python -P` and must import this nibbleflow, even from a checkout."""
    root = Path(__file__).parents[1]
    environment = dict(os.environ)
    if (root / "pyproject.toml").is_file():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    return environment


def log_to_stderr(level: int = logging.INFO) -> None:
    """Standard output is kept for results."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("nibbleflow")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level)
