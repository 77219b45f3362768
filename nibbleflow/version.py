"""The release's version, apart from the package's top so that importing it imports nothing else."""

__version__ = "0.4.0"
