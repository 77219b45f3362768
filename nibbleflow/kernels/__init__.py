"""The model's operations. `x.py` is the torch form, which the CPU runs; `x_gpu.py` is its GPU kernel.

Nothing imports a `_gpu` module until a GPU is chosen, so a CPU install needs none of their libraries.
"""
