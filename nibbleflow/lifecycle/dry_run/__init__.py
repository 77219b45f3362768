"""Checks a release and says what it would do, without doing it."""
