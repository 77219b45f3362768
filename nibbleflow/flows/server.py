"""Checks the Prefect server to which a flow run in this process reports."""

from prefect.client.orchestration import get_client

from nibbleflow.errors import NibbleflowError


def require_server() -> None:
    """Start the temporary server if none is configured, and explain one that does not answer."""
    try:
        with get_client(sync_client=True) as client:
            problem: object = client.api_healthcheck()
    except (RuntimeError, ValueError) as error:
        problem = error
    if problem:
        raise NibbleflowError(
            f"Prefect's server is not available ({problem}). Start the one at PREFECT_API_URL, "
            "or unset that to use a temporary one."
        )
