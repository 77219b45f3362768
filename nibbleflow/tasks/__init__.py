"""The stages of a release as Prefect tasks: thin wrappers that add retries, logs and artifacts."""
