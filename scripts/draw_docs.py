"""Draw the pictures of the guides to thresholds and regression, from the data of their examples."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fastnmm as nm
from fastnmm import plot

DOCS = Path(__file__).parent.parent / "docs"


def thresholds(ax):
    mu = np.repeat([0.0, 3.0], [90_000, 10_000])
    z = mu + nm.normal(mu.size, rng=0)
    plot.sure_curve(z, 1, ax=ax)
    grid = np.linspace(0, ax.lines[0].get_xdata().max(), 25)
    errors = [np.sum((nm.soft_threshold(z, threshold) - mu) ** 2) for threshold in grid]
    ax.plot(grid, errors, "k.", markersize=4, label="true error")
    ax.set(ylabel="total squared error")
    ax.legend()


def regression(ax):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 300)
    y = np.sin(x) + rng.normal(0, 0.3, 300)
    fit = nm.basis_regression(x, y)
    grid = np.linspace(x.min(), x.max(), 400)
    ax.plot(x, y, ".", color="0.6", markersize=3, label="data")
    ax.plot(grid, np.sin(grid), "k--", linewidth=1, label="true curve")
    ax.plot(grid, fit.predict(grid), label="fit")
    ax.fill_between(grid, *fit.interval(grid), alpha=0.3, label="95% interval")
    ax.set(xlabel="x", ylabel="y")
    ax.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


if __name__ == "__main__":
    for draw in thresholds, regression:
        figure = Figure(figsize=(6.4, 3.2), layout="constrained")
        draw(figure.subplots())
        figure.savefig(DOCS / f"{draw.__name__}.png", dpi=90)
