"""Stored checkpoints, their results and their aliases, in a folder or in S3."""
