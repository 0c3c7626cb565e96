"""Kernels for empirical Bayes: summarising the data, fitting priors to the summary, and posteriors."""
