"""GEMMs for dense layers and experts, with weights in 16 bits, NVFP4 or AWQ."""
