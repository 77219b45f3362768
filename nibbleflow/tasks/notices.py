"""Telling people, through one of Prefect's notification blocks."""

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from nibbleflow.errors import UnreachableError, UsageError
from nibbleflow.tasks.policy import stage


def load_block(slug: str) -> NotificationBlock:
    try:
        block = Block.load(slug)
    except ValueError:
        block = None
    if not isinstance(block, NotificationBlock):
        raise UsageError(
            f"There is no notification block {slug!r}. Name one as TYPE/NAME; see `prefect block ls`."
        )
    return block


@stage("notify", retry=True)
def notify(slug: str, subject: str, body: str) -> None:
    block = load_block(slug)
    try:
        with block.raise_on_failure():
            block.notify(body, subject)  # type: ignore[unused-coroutine]
    except Exception as error:  # its message may hold the webhook's secret address
        raise UnreachableError(f"The notice through {slug} failed ({type(error).__name__}).") from None
