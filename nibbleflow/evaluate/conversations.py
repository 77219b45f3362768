"""Reads a conversation from a row, in the form of OpenAI's `messages`."""

from typing import Any

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.problem import Turn
from nibbleflow.files.tables import nested_value

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_conversation(messages: Any, location: str) -> list[Turn]:
    """Return the turns, which end with the user's, or with one reply to that."""
    messages = nested_value(messages)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise NibbleflowError(f"{location}: `messages` must be a list of objects with a role and a content.")
    turns = [
        _read_turn(message, f"{location}, message {number}") for number, message in enumerate(messages, 1)
    ]
    asked = turns[:-1] if turns and turns[-1].role == "assistant" else turns
    if not asked or asked[-1].role != "user" or not asked[-1].content.strip():
        raise NibbleflowError(f"{location}: the messages must end with a user's text, or one reply to it.")
    return turns


def _read_turn(message: dict[str, Any], location: str) -> Turn:
    role = str(message.get("role")).strip().lower()
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise NibbleflowError(f"{location}: calls of tools cannot be evaluated. Leave this row out.")
    if role not in ROLES:
        raise NibbleflowError(f"{location}: the role must be system, user or assistant, not {role[:40]!r}.")
    return Turn(ROLES[role], read_content(message.get("content"), location))


def read_content(content: Any, location: str) -> str:
    """Return a message's text, which may come as a list of parts."""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise NibbleflowError(f"{location}: only text can be evaluated, and no images or audio.")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise NibbleflowError(f"{location}: the content must be a text.")
    return content
