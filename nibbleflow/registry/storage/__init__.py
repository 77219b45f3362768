"""The places where a registry keeps its files: a folder or an S3 bucket."""
