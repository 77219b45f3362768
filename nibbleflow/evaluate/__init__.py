"""Asks an engine word problems over HTTP, scores the answers, and judges a candidate."""
