"""Scorers. Each reads the right answers of a data set, and marks replies against them."""
