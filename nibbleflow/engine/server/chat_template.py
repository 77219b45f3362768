"""Renders a model's chat template with transformers, in its sandbox."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.errors import UsageError

MAX_CAUSE_CHARACTERS = 1000


def render_chat(
    chat: ChatConfig, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], continue_last: bool
) -> str:
    """Render messages as a prompt. With `continue_last`, it ends inside the last message."""
    if chat.template is None:
        raise UsageError(f"{chat.problem} Use /v1/completions or /generate.")
    # Clients send fields such as tool_calls as null, and templates only ask whether they are there.
    conversation = [
        {key: value for key, value in message.items() if value is not None} for message in messages
    ]
    arguments = {
        **chat.special_tokens,
        "add_generation_prompt": not continue_last,
        **variables,
        "conversations": [conversation],
        "chat_template": chat.template,
        "continue_final_message": continue_last,
        "return_assistant_tokens_mask": False,
    }
    try:
        (prompt,), _ = render_jinja_template(**arguments)
    except Exception as error:  # a template can fail in any way that its expressions can
        cause = str(error)[:MAX_CAUSE_CHARACTERS]
        raise UsageError(f"The model's chat template refused these messages: {cause}") from None
    return prompt
