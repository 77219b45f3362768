"""Quantizes a 16-bit checkpoint into a verified NVFP4 one."""
