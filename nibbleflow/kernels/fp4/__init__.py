"""Rounding to NVFP4: block scales, GPTQ's inner loop, and activations."""
