"""Has a model write more calibration text for itself."""

import logging

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint
from nibbleflow.checkpoint.pretrained.loading import load_model

log = logging.getLogger(__name__)
SEQUENCE_LENGTH = 256
OPENING_TOKENS = 12
MAX_MEMORY_FRACTION = 1 / 8  # of a GPU, for the weights of a model that counts as cheap to sample from
BYTES_PER_SEQUENCE = 256 << 20  # of the GPU's memory, which sets the batch size
CPU_BATCH_SIZE = 32
# Not cuDNN's, which builds a plan for every new length.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def is_cheap_to_sample(source: PretrainedCheckpoint, device: torch.device) -> bool:
    """Say whether the whole model fits a GPU with ease. Its total memory decides, so that a rerun agrees."""
    if device.type != "cuda":
        return False
    num_weights = sum(parameter.numel() for parameter in source.skeleton.parameters())
    return 2 * num_weights <= MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


def sample_sequences(
    source: PretrainedCheckpoint, sequences: list[list[int]], num_tokens: int, device: torch.device
) -> list[list[int]]:
    """Sample about `num_tokens` tokens, in sequences that each begin as one of `sequences` does."""
    length = min(SEQUENCE_LENGTH, source.summary.context_length, max(num_tokens, 2))
    opening_length = min(OPENING_TOKENS, max(map(len, sequences)), length - 1)
    openings = [sequence[:opening_length] for sequence in sequences if len(sequence) >= opening_length]
    prompts = torch.tensor([openings[index % len(openings)] for index in range(-(-num_tokens // length))])
    if device.type == "cuda":
        batch_size = torch.cuda.get_device_properties(device).total_memory // BYTES_PER_SEQUENCE
    else:
        batch_size = CPU_BATCH_SIZE
    log.info("Sampling %d more calibration tokens from the model", len(prompts) * length)

    model = load_model(source, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    # The model's own distribution, with no token that ends a sequence early.
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, max_length=length)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), sdpa_kernel(ATTENTION_KERNELS):
        torch.manual_seed(0)
        batches = [
            model.generate(input_ids=batch, attention_mask=torch.ones_like(batch))
            for batch in prompts.to(device).split(batch_size)
        ]
    return torch.cat(batches).tolist()
