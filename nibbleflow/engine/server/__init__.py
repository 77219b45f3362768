"""The front process: HTTP, tokenizing and stop strings. It never imports torch."""
