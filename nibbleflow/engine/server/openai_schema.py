"""Request bodies of the OpenAI routes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nibbleflow.engine.server.schema import NEUTRAL_SAMPLING, Each, Label, SamplingParams, TokenIds, TopCount

RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("suffix", "tools", "functions", "audio", "prediction", "lora_path"), ()),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(BaseModel):
    """Sampling fields are gathered under their /generate names, and checked as they are there."""

    sampling: SamplingParams
    rid: Label | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_original_logprob: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, neutral in NEUTRAL.items():
            if given.get(name) not in (None, "", [], *neutral):
                raise ValueError(f"{name} is not supported")
        named = {RENAMED.get(name, name): value for name, value in given.items() if value is not None}
        known = SamplingParams.model_fields.keys() | NEUTRAL_SAMPLING.keys()
        return named | {"sampling": {name: named[name] for name in named.keys() & known}}


class CompletionBody(Body):
    prompt: Annotated[str | Each[str] | TokenIds | Each[TokenIds], Field(union_mode="left_to_right")]
    echo: bool = False
    logprobs: TopCount | None = None


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return "" if given is None else given
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in given):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in given)


class ChatBody(Body):
    messages: Each[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
