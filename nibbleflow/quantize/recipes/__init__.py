"""The ways to round a matrix to NVFP4."""
