"""Declares each option once, for the command line and the flows. Only the standard library is imported."""
