"""Tells people of a bad night, through one of Prefect's notification blocks."""

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from nibbleflow.errors import UnreachableError, UsageError
from nibbleflow.tasks.step import step


def load_block(slug: str) -> NotificationBlock:
    """Load the notification block that is named TYPE/NAME."""
    try:
        block = Block.load(slug)
    except ValueError:
        block = None
    if not isinstance(block, NotificationBlock):
        raise UsageError(
            f"There is no notification block {slug!r}. Name one as TYPE/NAME; see `prefect block ls`."
        )
    return block


@step("notify", "{slug}", retry=True)
def notify(slug: str, subject: str, body: str) -> None:
    """Send one notice."""
    block = load_block(slug)
    try:
        with block.raise_on_failure():
            block.notify(body, subject)  # type: ignore[unused-coroutine]
    except Exception as error:  # its message may hold the webhook's secret address
        raise UnreachableError(f"The notice through {slug} failed ({type(error).__name__}).") from None
