"""One command from an LLM checkpoint to a proven NVFP4 model in production."""

__version__ = "0.1.0"
