"""What each model family's layers are, and which tensors they need. Nothing here imports torch."""
