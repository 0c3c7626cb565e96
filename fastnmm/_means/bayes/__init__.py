"""Empirical Bayes: fit a prior to the data, and give each mean's posterior under it.

A pass reduces each vector to cells (`summary`), and one kernel fits a prior to points that stand in for them
(`fitting`). Estimated sigmas and covariates first need a sample (`elements`), to which the variances' prior and the
`trend` are fitted. Each statistic is then one more pass (`model`, `tables`).
"""
