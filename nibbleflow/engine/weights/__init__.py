"""The weight arena: its layout, the one path that fills it, and the swap that replaces its contents."""
