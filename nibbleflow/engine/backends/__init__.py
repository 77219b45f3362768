"""Builds the weight arena, the model and the KV cache on a CPU or a GPU."""
