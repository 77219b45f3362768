"""From a 16-bit checkpoint to a verified NVFP4 one."""
