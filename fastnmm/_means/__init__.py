"""Estimators of many means, with their risks."""
