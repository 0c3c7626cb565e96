"""Kernels for empirical Bayes: summarising the data, fitting priors to the summary, and posteriors."""

from fastnmm._kernels.cpu.bayes.cells import cells_of, least_sigma

__all__ = ["cells_of", "least_sigma"]  # what `cuda.bayes` has too
