"""Request bodies, as SGLang's clients send them."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from nibbleflow.engine.messages import MAX_STOP_TOKENS
from nibbleflow.engine.server.limits import (
    MAX_GENERATIONS,
    MAX_PICKED_TOKENS,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
)

GREEDY_BELOW = 1e-6  # a lower temperature counts as 0

# Clients send these at their neutral value even when they do not use them.
NEUTRAL_SAMPLING: dict[str, Any] = {
    "beam_width": 1,
    "stream_interval": 1,
    "stop_regex": None,
    "regex": None,
    "json_schema": None,
    "ebnf": None,
    "structural_tag": None,
    "custom_params": None,
    "watermark": None,
}
# These are accepted only when they are empty or false.
UNSUPPORTED_FIELDS = (
    "image_data",
    "audio_data",
    "video_data",
    "input_embeds",
    "lora_path",
    "return_hidden_states",
    "custom_logit_processor",
    "session_params",
)

T = TypeVar("T")
# Pydantic would otherwise describe every bad element, which for a long list takes seconds and gigabytes.
BoundedList = Annotated[list[T], Field(fail_fast=True, max_length=MAX_GENERATIONS)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
LogprobStart = Annotated[int, Field(ge=-1)]
PickedTokenIds = Annotated[TokenIds, Field(max_length=MAX_PICKED_TOKENS)]
Label = Annotated[str, Field(min_length=1, max_length=256)]


class SamplingParams(BaseModel):
    """The sampling parameters of one prompt, under SGLang's names."""

    model_config = ConfigDict(allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=0)] | None = 128
    min_new_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1, lt=2**63)
    min_p: float = Field(0.0, ge=0, le=1)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=1e-6, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-1e6, le=1e6)]] = {}
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: TokenIds = Field([], max_length=MAX_STOP_TOKENS)
    n: int = Field(1, ge=1, le=MAX_GENERATIONS)
    sampling_seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # has no effect on a fast tokenizer, here or in SGLang
    no_stop_trim: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, data: Any) -> Any:
        """Drop nulls and unsupported parameters that are at their neutral value, and refuse unknown ones."""
        if not isinstance(data, dict):
            return data
        params: dict[str, Any] = {}
        for name, value in data.items():
            if name == "custom_params" and isinstance(value, dict) and value.get("return_top_p_token_ids"):
                raise ValueError("return_top_p_token_ids is not supported; sample with a top_p of 1")
            if name in NEUTRAL_SAMPLING:
                if value not in (NEUTRAL_SAMPLING[name], None, [], {}, ""):
                    raise ValueError(f"{name} is not supported")
            elif name not in cls.model_fields and value is not None:
                raise ValueError(f"{name[:100]}: unknown parameter")
            elif name == "logit_bias" and isinstance(value, dict) and len(value) > MAX_PICKED_TOKENS:
                raise ValueError(f"logit_bias may have at most {MAX_PICKED_TOKENS} entries")
            elif name == "logit_bias" and value in ([], ""):
                continue
            elif name == "stop" and isinstance(value, str):
                params[name] = [value]
            elif value is not None or name == "max_new_tokens":  # there, null means up to the context length
                params[name] = value
        return params

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k == 0:
            raise ValueError("top_k must be -1 or at least 1")
        return self


class GenerateBody(BaseModel):
    """The body of /generate. A field that may be a list has one entry for each prompt."""

    text: str | BoundedList[str] | None = None
    input_ids: Annotated[TokenIds | BoundedList[TokenIds] | None, Field(union_mode="left_to_right")] = None
    sampling_params: SamplingParams | BoundedList[SamplingParams] = SamplingParams()
    rid: Label | BoundedList[Label] | None = None
    return_logprob: bool | BoundedList[bool] = False
    logprob_start_len: LogprobStart | BoundedList[LogprobStart] = -1
    top_logprobs_num: NumTopLogprobs | BoundedList[NumTopLogprobs] = 0
    token_ids_logprob: PickedTokenIds | BoundedList[PickedTokenIds | None] | None = None
    return_text_in_logprobs: bool = False
    return_original_logprob: bool | None = None
    return_routed_experts: bool = False
    routed_experts_start_len: LogprobStart = 0  # -1 is the prompt's last token
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, data: Any) -> Any:
        """Drop nulls, and refuse a request that uses an unsupported feature."""
        if not isinstance(data, dict):
            return data
        for name in UNSUPPORTED_FIELDS:
            value = data.get(name)
            is_used = any(value) if isinstance(value, list) else bool(value)
            if is_used:
                raise ValueError(f"{name} is not supported")
        return {name: value for name, value in data.items() if value is not None}


class ReloadBody(BaseModel):
    """The body of /update_weights_from_disk."""

    model_path: Annotated[str, Field(min_length=1, max_length=4096)]
    weight_version: Label | None = None
    abort_all_requests: bool = False
    partial: bool = False
    revision: Label | None = None
    load_format: Literal["auto", "safetensors"] | None = None
    expected_weight_hash: Label | None = None
    keep_tokenizer: bool = False
    base_model: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    timeout: Annotated[float, Field(gt=0, le=1e9)] | None = None


class PauseBody(BaseModel):
    """The body of /pause_generation."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class AbortBody(BaseModel):
    """The body of /abort_request."""

    rid: str | None = None
    abort_all: bool = False


class VersionBody(BaseModel):
    """The body of /update_weight_version."""

    new_version: Label
    abort_all_requests: bool = True


class CheckerBody(BaseModel):
    """The body of /weights_checker."""

    action: Literal["checksum", "raw_checksum", "snapshot", "compare", "reset_tensors"] = "checksum"
