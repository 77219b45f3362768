"""The recipes that round weights to NVFP4."""
