"""The steps of the flows as Prefect tasks: thin wrappers that add a name, retries and artifacts."""
