"""Reaches engines from outside: the HTTP client, the replicas of a rollout, and the launcher."""
