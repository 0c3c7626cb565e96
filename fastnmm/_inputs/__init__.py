"""Argument checks and labels: what stands between a user's values and the engine."""
