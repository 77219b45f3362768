"""Separates what a reply answers from its thinking, its control tokens and what follows the answer."""

import re

NEXT_QUESTION = "\nQuestion:"
# As Qwen and DeepSeek, Mistral, Seed, Kimi, EXAONE, gpt-oss and Gemma write them.
THINKING_OPENS = re.compile(
    r"<think>|\[THINK\]|<seed:think>|◁think▷|<thought>|<\|channel\|>analysis|<\|channel>thought"
)
THINKING_CLOSES = re.compile(
    r"</think>|\[/THINK\]|</seed:think>|◁/think▷|</thought>|<\|channel\|>final|<channel\|>"
)
CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]{1,60}[|\uff5c]>")
# Its digits are no answer. It is kept where whole texts are compared, as it may be a placeholder.
NUMBERED_TOKEN = re.compile(r"<[A-Za-z_]{2,30}\d{1,6}>")
MAX_BOX_CHARACTERS = 400


def after_thinking(reply: str) -> str | None:
    """Return what a reply says after its thinking, or None if it is still thinking."""
    text = THINKING_CLOSES.split(reply)[-1]
    return None if THINKING_OPENS.search(text) else CONTROL_TOKEN.sub(" ", text)


def final_part(reply: str) -> str | None:
    """Return what a reply says after its thinking, and before it makes up a next question."""
    text = after_thinking(reply)
    return None if text is None else NUMBERED_TOKEN.sub(" ", text.partition(NEXT_QUESTION)[0])


def closes_unopened_thinking(reply: str) -> bool:
    """Say whether a reply looks as if its prompt had opened the thinking."""
    return bool(THINKING_CLOSES.search(reply)) and not THINKING_OPENS.search(reply)


def boxes(text: str) -> list[str]:
    """List the content of each LaTeX box that is closed."""
    contents = []
    for opening in re.finditer(r"\\(?:boxed|fbox) ?\{", text):
        rest = text[opening.end() : opening.end() + MAX_BOX_CHARACTERS]
        depth = 1
        for brace in re.finditer(r"[{}]", rest):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                contents.append(rest[: brace.start()])
                break
    return contents
