"""The formulas, and the compiled loops that run them on each processor. A kernel trusts its arguments."""
