"""Prefect flows. A flow's body lists its steps, which are tasks, in order."""

import os

from nibbleflow.settings import bypass_proxy_for_loopback

# Prefect reads these as it is imported. Its temporary server can need over its own 20 s for a first start.
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
bypass_proxy_for_loopback()
