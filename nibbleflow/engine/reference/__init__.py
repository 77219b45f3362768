"""The reference engine: transformers' model on dequantized weights, behind the same server."""
