"""Reads, writes, hashes and downloads files, with no knowledge of models."""
