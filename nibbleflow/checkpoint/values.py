"""Which stored values are unusable. The loader and `verify` share these rules."""

import torch

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
}
NOT_FINITE = "holds NaN or infinity"
UNTIED_HEAD = "differs from the embedding, though tie_word_embeddings is true; set that to false to use it"


def find_unusable(suffix: str, stacked: torch.Tensor) -> tuple[torch.Tensor, str]:
    """A flag for each of the stacked tensors, and what a raised flag means. Never waits for a GPU."""
    rows = stacked.reshape(len(stacked), -1)
    if stacked.dtype == torch.float8_e4m3fn:
        return rows.view(torch.uint8).amax(dim=1) >= 0x7F, "holds a block scale that is NaN or negative"
    least, most = rows.aminmax(dim=1)
    if suffix in ("weight_scale", "weight_scale_2", "input_scale"):
        return ~((least > 0) & (most < torch.inf)), "is not a finite, positive scale"
    return ~((least > -torch.inf) & (most < torch.inf)), NOT_FINITE
