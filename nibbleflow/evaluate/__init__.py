"""Evaluates a model over HTTP, scores its answers, and judges a candidate."""
