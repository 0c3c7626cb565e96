"""Exact searches of magnitudes. Those of a long vector are generators of passes, and hold little of it at a time."""
