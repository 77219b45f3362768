"""Tensor parallelism. Rank 0 schedules and samples; the others compute their shares of what it announces."""
