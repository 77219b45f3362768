"""Request bodies of the OpenAI routes."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from nibbleflow.engine.server.schema import (
    NEUTRAL_SAMPLING,
    BoundedList,
    Label,
    NumTopLogprobs,
    SamplingParams,
    TokenIds,
)

# OpenAI's names of sampling parameters, and the names that /generate has for them.
SAMPLING_ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}
# Unsupported fields, and the values that they may have besides an empty one.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "suffix": (),
    "tools": (),
    "functions": (),
    "audio": (),
    "prediction": (),
    "lora_path": (),
}


class StreamOptions(BaseModel):
    """Which chunks of a stream report token usage: the last one, or every one."""

    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class OpenAIBody(BaseModel):
    """The fields that completion and chat requests share."""

    sampling: SamplingParams
    rid: Label | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_original_logprob: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling(cls, data: Any) -> Any:
        """Move the sampling fields into `sampling`, where they are checked as they are for /generate."""
        if not isinstance(data, dict):
            return data
        for name, neutral_values in NEUTRAL_VALUES.items():
            if data.get(name) not in (None, "", [], *neutral_values):
                raise ValueError(f"{name} is not supported")
        fields = {
            SAMPLING_ALIASES.get(name, name): value for name, value in data.items() if value is not None
        }
        sampling_names = SamplingParams.model_fields.keys() | NEUTRAL_SAMPLING.keys()
        return fields | {"sampling": {name: fields[name] for name in fields.keys() & sampling_names}}


class CompletionBody(OpenAIBody):
    """The body of /v1/completions."""

    prompt: Annotated[
        str | BoundedList[str] | TokenIds | BoundedList[TokenIds], Field(union_mode="left_to_right")
    ]
    echo: bool = False
    logprobs: NumTopLogprobs | None = None


class Message(BaseModel):
    """One chat message. Fields other than these two are passed on to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, data: Any) -> Any:
        """Join content that comes as a list of text parts."""
        if not isinstance(data, list):
            return "" if data is None else data
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in data):
            raise ValueError("only text parts are supported")
        return "\n".join(part["text"] for part in data)


class ChatBody(OpenAIBody):
    """The body of /v1/chat/completions."""

    messages: BoundedList[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool = False
