"""Reading, writing, hashing and downloading files, with no knowledge of models."""
