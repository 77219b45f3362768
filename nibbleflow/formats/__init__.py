"""The formats in which weights are stored, and how a configuration declares them."""
