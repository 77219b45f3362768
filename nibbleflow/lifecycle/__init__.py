"""What the flows decide and record between their steps. Nothing here imports Prefect."""
