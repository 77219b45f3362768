"""Launches the user's own installation of SGLang or vLLM, which are called peers here."""
