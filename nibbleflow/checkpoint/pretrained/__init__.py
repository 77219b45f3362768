"""Any causal language model that transformers defines: its modules, and which stored tensors fill them."""
