"""Models are arithmetic over views of the weight arena. They have no way to load anything."""
