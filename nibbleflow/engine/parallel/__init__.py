"""Tensor parallelism. Rank 0 schedules and samples; its followers run the same steps on their shards."""
