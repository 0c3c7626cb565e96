"""Nonparametric regression as a normal means problem: expand y in an orthonormal basis, and shrink the coefficients."""

from fastnmm._means.regression.fit import RegressionFit, basis_regression

__all__ = ["RegressionFit", "basis_regression"]
