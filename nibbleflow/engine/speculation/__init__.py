"""Speculative decoding: a step checks several guessed tokens at once, and keeps those that were right."""
