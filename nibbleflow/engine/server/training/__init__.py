"""The routes through which a trainer sends weights, and takes the GPU's memory for a while."""
