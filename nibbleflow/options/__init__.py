"""Declares each option once, for the command line and the flows. Importing this costs next to nothing."""
