"""PEFT's LoRA adapters, and how one is merged into its base model."""
