"""Uploads a stored version to the Hugging Face hub, with a model card and nothing private."""
