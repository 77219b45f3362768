"""Memory that an engine shares with a trainer, or gives back to it."""
