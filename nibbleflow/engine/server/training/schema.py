"""The bodies of the trainers' routes. Those for process groups and memory are SGLang's."""

import math
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from nibbleflow.engine.memory.handle import NUM_SLOTS, BucketEntry, aligned
from nibbleflow.engine.options import MemoryTag
from nibbleflow.engine.server.schema import Label
from nibbleflow.files.shards import ITEM_BYTES, SAFETENSORS_DTYPES

DEFAULT_GROUP = "weight_update_group"
MAX_BUCKET_TENSORS = 65_536


def _from_torch_dtype(name: str) -> str:
    if name.removeprefix("torch.") not in SAFETENSORS_DTYPES:
        raise ValueError(f"{name[:100]} is not a type that weights have")
    return SAFETENSORS_DTYPES[name.removeprefix("torch.")]


Size = Annotated[int, Field(ge=0, lt=1 << 48)]
Shape = Annotated[list[Size], Field(max_length=8)]
TensorName = Annotated[str, Field(min_length=1, max_length=1024)]
Dtype = Annotated[str, AfterValidator(_from_torch_dtype)]  # is then held as safetensors spells it
Selector = Literal["all", "target"]  # there is no draft model
_BOUNDED = Field(fail_fast=True, max_length=MAX_BUCKET_TENSORS)


class GroupBody(BaseModel):
    """The body of /destroy_weights_update_group."""

    group_name: Label = DEFAULT_GROUP


class JoinBody(GroupBody):
    """The body of /init_weights_update_group."""

    master_address: Label
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(ge=2, le=1 << 20)
    backend: Literal["nccl", "gloo"] = "nccl"


class BroadcastBody(GroupBody):
    """The body of /update_weights_from_distributed."""

    names: Annotated[list[TensorName], _BOUNDED]
    dtypes: Annotated[list[Dtype], _BOUNDED]
    shapes: Annotated[list[Shape], _BOUNDED]
    load_format: Literal["flattened_bucket"] | None = None
    weight_version: Label | None = None
    abort_all_requests: bool = False
    selector: Selector = "all"

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise ValueError("names, dtypes and shapes must have equal lengths")
        return self

    @property
    def num_bytes(self) -> int:
        _, spans = self.layout
        return spans[-1][1] if spans else 0

    @cached_property
    def layout(self) -> tuple[list[BucketEntry], list[tuple[int, int]]]:
        """The tensors' places in a slot, and the bytes that each of the trainer's broadcasts fills."""
        entries = []
        spans = []
        end = 0
        for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True):
            start = end if self.load_format else aligned(end)
            end = start + math.prod(shape) * ITEM_BYTES[dtype]
            entries.append(BucketEntry(name, dtype, shape, start))
            spans.append((start, end))
        return entries, [(0, end)] if self.load_format else spans


class SessionBody(BaseModel):
    """The body of /begin_weight_update."""

    selector: Selector = "all"
    partial: bool = False


class PostProcessBody(BaseModel):
    """The body of /post_process_weights, which slime sends before and after its buckets."""

    post_process_quantization: bool = False


class CommitOptions(BaseModel):
    """The query of /update_weights_from_stream."""

    weight_version: Label | None = None
    abort_all_requests: bool = False
    partial: bool = False


class SharedBeginBody(CommitOptions):
    """The body of /begin_shared_update."""

    min_bytes: Size


class SharedBody(BaseModel):
    """The body of /commit_shared_update and /abandon_shared_update."""

    update_id: Label


class SharedGrowBody(SharedBody):
    """The body of /grow_shared_buffer."""

    min_bytes: Size


class SharedBucketBody(SharedBody):
    """The body of /stage_shared_bucket. Each tensor is a name, a type, a shape and an offset."""

    slot: int = Field(ge=0, lt=NUM_SLOTS)
    tensors: Annotated[list[tuple[TensorName, Dtype, Shape, Size]], _BOUNDED]


class MemoryBody(BaseModel):
    """The body of /release_memory_occupation and /resume_memory_occupation. No tags means all."""

    tags: Annotated[list[MemoryTag], Field(max_length=16)] | None = None
