"""The model's operations. `x.py` is written in torch and runs on the CPU; `x_gpu.py` is its GPU kernel.

Nothing imports a `_gpu` module until a GPU is chosen, so a CPU install needs none of their libraries.
"""
