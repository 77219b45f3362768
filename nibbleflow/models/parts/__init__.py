"""The parts of a layer. Each states its own tensors, how ranks divide them, and any cache."""
