"""Kernels for empirical Bayes: summarising the data, fitting priors to the summary, and posteriors.

The usual path of a fit grows no list, since threads queue for the allocator's lock when they do.
"""

from fastnmm._kernels.cpu.bayes.cells import cells_of, least_sigma

__all__ = ["cells_of", "least_sigma"]  # what `cuda.bayes` has too
