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
    if (start := text.rfind(content.strip())) < 0 or not content.strip():
        raise UsageError("continue_final_message needs a last message whose text the chat template keeps.")
    kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
    return text[:start] + kept


class _Generation(Extension):
    """`{% generation %}` marks text for trainers, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=2)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    # Jinja's own tojson escapes for HTML.
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda spelling: datetime.now().strftime(spelling)
    return environment.from_string(source)
