"""Renders a model's chat template, in Jinja's sandbox, with the helpers that templates expect."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.errors import UsageError


def render_chat(
    chat: ChatConfig, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], continue_last: bool
) -> str:
    """Render messages as a prompt. With `continue_last`, it ends inside the last message."""
    if chat.template is None:
        raise UsageError(f"{chat.problem} Use /v1/completions or /generate.")
    context = {"tools": None, "documents": None, "add_generation_prompt": not continue_last}
    try:
        text = _compile(chat.template).render(
            {**chat.special_tokens, **context, **variables, "messages": messages}
        )
    except Exception as error:  # a template can fail in any way that its expressions can
        raise UsageError(f"The model's chat template refused these messages: {error}") from None
    if not continue_last:
        return text
    content = messages[-1]["content"]
    start = text.rfind(content.strip())
    if start < 0 or not content.strip():
        raise UsageError("continue_final_message needs a last message whose text the chat template keeps.")
    # Trailing whitespace stays only if the template left it in.
    ending = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
    return text[:start] + ending


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks text for trainers and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Serialize a value as JSON. Jinja's own tojson escapes for HTML."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


@lru_cache(maxsize=2)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda date_format: datetime.now().strftime(date_format)
    return environment.from_string(source)
