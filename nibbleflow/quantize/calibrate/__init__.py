"""Runs calibration text through transformers' own layers, one at a time, and observes each GEMM's inputs."""
