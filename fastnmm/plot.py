"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from fastnmm._engine.vectors import vectors_of
from fastnmm._inputs import checks
from fastnmm._inputs.public import public
from fastnmm._kernels.formulas.bayes import LOG_DENSITY
from fastnmm._means import threshold
from fastnmm._means.bayes.model import FittedModel
from fastnmm._means.bayes.posterior import Posterior
from fastnmm._means.bayes.prior import Prior
from fastnmm._random.maxima import gaussian_max, max_bound, max_distribution
from fastnmm._random.simulation import SimulatedRisk
from fastnmm._random.streams import Seed
from fastnmm._types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["denoised", "maxima", "prior", "risks", "shrinkage", "sure_curve"]

_FIGURE_SIZE = 6.4, 4.2  # inches
_WIDE_FIGURE_SIZE = 12.0, 4.5
_BAR_INCHES = 0.45  # of a figure's height, for each bar
_MARGIN_INCHES = 1.2

_CURVE_POINTS = 1000
_LEAST_COUNT_FOR_CURVE = 8  # the universal threshold of fewer values would end the curve before 2 sigma
_SHOWN_PERCENTILES = 0.1, 99.9  # of an estimate; a few wild values must not set the contrast
_SHOWN_SDS = 3  # of what a denoiser removed
_FAR_OUTLIER = 30  # times the bulk of the data, which linear axes would then leave too small to see
_LINEAR_DECADES = 3  # the room that the bulk gets on each side of 0 instead
_MOST_TICKS = 6
_PANEL_GAP = 0.02  # of a panel's width

_MOST_READ = 1 << 21  # elements, evenly spaced through the data
_MOST_DRAWN = 2000
_MOST_AVERAGED = 400  # elements, whose marginal densities are averaged
_MOST_BINS = 100
_FAR = 6  # interquartile ranges beyond a quartile, which is 9 standard deviations from the middle of normal data
_BULK_SHARE = 0.9
_LEAST_ATOM = 0.005  # a weight that would be labelled 0%


def _axes(ax: Axes | None, size: tuple[float, float] = _FIGURE_SIZE) -> Axes:
    """Return the given axes, or those of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as missing:
        raise ImportError("fastnmm.plot needs Matplotlib: install fastnmm with its 'plot' extra") from missing
    return pyplot.figure(figsize=size, layout="constrained").add_subplot()


@public("other")
def sure_curve(z: ArrayLike, sigma: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw SURE against the soft threshold, with the minimum marked.

    Parameters
    ----------
    z : array_like
        The data, taken as one vector.
    sigma : float or array_like
        The standard deviation of the noise.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Examples
    --------
    >>> from fastnmm import normal, plot
    >>> ax = plot.sure_curve(normal(1000, sigma=1.5, rng=0), sigma=1)
    """
    best = threshold.sure_threshold(z, sigma)
    count = max(np.size(z), _LEAST_COUNT_FOR_CURVE)
    universal = threshold.universal_threshold(count, float(np.max(sigma)))
    thresholds = np.linspace(0, max(1.5 * float(best.threshold), float(universal)), _CURVE_POINTS)
    curve = threshold.sure_curve(z, sigma, np.union1d(thresholds, best.threshold))

    ax = _axes(ax)
    ax.plot(curve.thresholds, curve.sure, label="SURE")
    ax.plot(best.threshold, best.sure, "o", label=f"minimum, at {best.threshold:.4g}")
    ax.set(xlabel="threshold", ylabel="estimated total squared error")
    ax.legend()
    return ax


def _entries(field: object) -> Array:
    """Return a field of a `SimulatedRisk`, which is a number or a dict of them, as a vector."""
    return np.array(list(field.values()) if isinstance(field, dict) else [field], float)


def risks(result: SimulatedRisk, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each simulated risk, with two standard errors either side.

    Parameters
    ----------
    result : SimulatedRisk
        What `simulate_risk` returned. With several losses, the bars of each are together and have one colour.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Examples
    --------
    >>> from fastnmm import james_stein, plot, simulate_risk, sure_shrink
    >>> estimators = {"James–Stein": james_stein, "SURE": sure_shrink}
    >>> ax = plot.risks(simulate_risk(estimators, [1.0] * 20, sigma=1, rng=0))
    """
    risk = _entries(result.risk)
    stderr = _entries(result.stderr)
    labels = result.labels
    losses = list(dict.fromkeys(label[-1] for label in labels))
    ax = _axes(ax, (_FIGURE_SIZE[0], _MARGIN_INCHES + _BAR_INCHES * len(risk)))

    names: list[str] = []
    for loss in losses:
        entries = [at for at, label in enumerate(labels) if label[-1] == loss]
        places = len(names) + np.arange(len(entries))
        bars = ax.barh(places, risk[entries], height=0.6, xerr=2 * stderr[entries], capsize=3)
        ax.bar_label(bars, fmt="%.4g", padding=4)
        names += [": ".join(map(str, labels[at] if len(losses) > 1 else labels[at][:-1])) for at in entries]

    meaning = "total squared error" if losses == ["squared_error"] else "loss"
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlabel=f"risk (expected {meaning})", ylim=(len(names) - 0.5, -0.5))
    ax.margins(x=0.15)
    return ax


def maxima(ns: ArrayLike, *, size: int = 5, rng: Seed = None, ax: Axes | None = None) -> Axes:
    """Draw simulated maxima of n standard normals against n, with their exact mean and the bound √(2 log n).

    Parameters
    ----------
    ns : array_like of int
        The values of n.
    size : int, optional
        How many maxima to simulate for each.
    rng : int or numpy.random.Generator, optional
        Anything that `numpy.random.default_rng` takes.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Examples
    --------
    >>> from fastnmm import plot
    >>> ax = plot.maxima([10, 100, 1000], rng=0)
    """
    counts = sorted(checks.count(n, "ns", 1) for n in np.ravel(ns).tolist())
    generator = checks.generator(rng)
    simulated = [gaussian_max(n, size=size, rng=generator) for n in counts]

    ax = _axes(ax)
    ax.plot(counts, [max_bound(n) for n in counts], "k--", label="bound on the mean, √(2 log n)")
    ax.plot(counts, [max_distribution(n).mean() for n in counts], label="exact mean")
    ax.plot(np.repeat(counts, size), np.ravel(simulated), ".", label="simulated")
    ax.set(xscale="log", xlabel="n", ylabel="maximum of n standard normals")
    ax.legend()
    return ax


def _with_gaps(values: ArrayLike, name: str) -> Array:
    """Return floats, with NaN for what is masked or infinite."""
    floats = np.asarray(checks.masked_as_nan(values, name), float)
    return np.where(np.isfinite(floats), floats, np.nan)


def _draw_signal(ax: Axes, before: Array, after: Array, low: float, spread: float) -> None:
    """Draw the estimate over the input, and what was removed below them."""
    offset = low - 2.5 * spread  # clear of the input's noise
    ax.plot(before, color="0.7", linewidth=0.6, label="input")
    ax.plot(after, color="C0", linewidth=1.2, label="estimate")
    ax.plot(before - after + offset, color="C1", linewidth=0.6, label="removed")
    ax.axhline(offset, color="k", linewidth=0.6, label="zero for what was removed")
    ax.set(xlabel="sample")
    ax.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


def _draw_image(ax: Axes, before: Array, after: Array, low: float, high: float, spread: float) -> None:
    """Draw the input, the estimate and what was removed side by side."""
    height, width = before.shape[:2]
    contrast = high - low or 1
    panels = {
        "input": (before - low) / contrast,
        "estimate": (after - low) / contrast,
        "removed": 0.5 + (before - after) / (2 * spread or 1),
    }
    for place, (title, panel) in enumerate(panels.items()):
        left = place * (1 + _PANEL_GAP) * width
        shown = np.nan_to_num(panel[..., :3]) if panel.ndim == 3 else panel
        ax.imshow(shown.clip(0, 1), "gray", vmin=0, vmax=1, extent=(left, left + width, height, 0))
        ax.annotate(title, (left + width / 2, 0), (0, 4), textcoords="offset points", ha="center", va="bottom")
    ax.set(xlim=(0, left + width), ylim=(height, 0))
    ax.set_axis_off()


@public("other")
def denoised(x: ArrayLike, estimate: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw a signal or an image, its estimate, and what was removed, which should look like plain noise.

    Parameters
    ----------
    x : array_like
        A signal, a grey image, or a colour image with its 3 or 4 channels last.
    estimate : array_like
        What a denoiser made of it.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Examples
    --------
    >>> import numpy as np
    >>> from fastnmm import denoise, normal, plot
    >>> x = np.sin(np.arange(1000) / 50) + normal(1000, sigma=0.2, rng=0)
    >>> ax = plot.denoised(x, denoise(x))
    """
    before = _with_gaps(x, "x")
    after = _with_gaps(estimate, "estimate")
    if before.shape != after.shape:
        raise ValueError(f"estimate has shape {after.shape}, but x has {before.shape}")
    if before.ndim not in (1, 2) and before.shape[2:] not in ((3,), (4,)):
        raise ValueError(
            f"x must be a signal, a grey image or a colour image, not of shape {before.shape}; pass a slice"
        )

    removed = before - after
    known = np.isfinite(removed)
    low, high = np.percentile(after[known], _SHOWN_PERCENTILES) if known.any() else (0.0, 1.0)
    spread = _SHOWN_SDS * removed[known].std() if known.any() else 1.0

    ax = _axes(ax, _WIDE_FIGURE_SIZE)
    if before.ndim == 1:
        _draw_signal(ax, before, after, low, spread)
    else:
        _draw_image(ax, before, after, low, high, spread)
    return ax


def _sample(posterior: Posterior) -> tuple[Array, Array, FittedModel]:
    """Return the z, the sigma and the model of some elements that enter the fit, in order of z."""
    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be what empirical_bayes returns, not {type(posterior).__name__}")
    vectors = posterior._model.observed.z
    if vectors.count != 1:
        raise ValueError(f"posterior has {vectors.count} vectors; to draw one, call empirical_bayes on it alone")

    step = max(math.ceil(vectors.length / _MOST_READ), 1)
    model = posterior._model.rearranged(lambda values: np.asarray(values.reshape(-1)[::step], float))
    z, sigma, df = np.broadcast_arrays(model.observed.z.array, model.observed.sigma, model.observed.df)
    (usable,) = np.nonzero(np.isfinite(z) & ((sigma > 0) | (df < np.inf)) & (sigma < np.inf) & ~np.isnan(df))
    if not usable.size:
        raise ValueError("there is nothing to draw: no element has a finite z and a positive, finite sigma")
    order = usable[np.argsort(z[usable])]
    return z[order], sigma[order], model.rearranged(lambda values: values[order])


def shrinkage(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Draw the posterior means against the data, with 95% intervals.

    Parameters
    ----------
    posterior : Posterior
        What `empirical_bayes` returned for one vector. Of a long one, 2000 elements are drawn, from its whole range.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on. If there are far outliers, both axes turn logarithmic beyond the bulk of the data.

    Examples
    --------
    >>> from fastnmm import empirical_bayes, normal, plot
    >>> ax = plot.shrinkage(empirical_bayes(normal(100, sigma=2, rng=0), sigma=1))
    """
    z, sigma, model = _sample(posterior)
    drawn = np.arange(z.size)
    if drawn.size > _MOST_DRAWN:
        # Half go by rank and half by value, so that neither the bulk nor the tails are left bare.
        by_value = np.searchsorted(z, np.linspace(z[0], z[-1], _MOST_DRAWN // 2))
        by_rank = np.linspace(0, z.size - 1, _MOST_DRAWN // 2).round().astype(int)
        drawn = np.union1d(by_rank, by_value)
    part = Posterior(model.rearranged(lambda values: values[drawn]))
    bulk = np.quantile(np.abs(z), _BULK_SHARE, method="lower") + np.median(sigma)

    ax = _axes(ax)
    ax.vlines(z[drawn], *part.interval(), color="0.8", linewidth=1, label="95% interval")
    ax.plot(z[drawn], part.mean(), ".", color="C0", markersize=4, label="posterior mean")
    if np.abs(z).max() > _FAR_OUTLIER * bulk:
        decade = 10 ** np.ceil(np.log10(bulk))  # so that no tick falls inside the linear part
        ax.set_xscale("symlog", linthresh=decade, linscale=_LINEAR_DECADES)
        ax.set_yscale("symlog", linthresh=decade, linscale=_LINEAR_DECADES)
        ax.locator_params(numticks=_MOST_TICKS)

    # The line is clipped to what is drawn already: shrunken estimates would fill little of the data's range.
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim(), xlabel="z", ylabel="estimate")
    ax.plot(ax.get_xlim(), ax.get_xlim(), "k--", linewidth=0.8, label="no shrinkage")
    ax.legend(loc="upper left")
    return ax


def _edges(z: Array, sigma: float) -> Array:
    first_quartile, third_quartile = np.quantile(z, [0.25, 0.75])
    spread = max(third_quartile - first_quartile, sigma)
    shown = z[(z >= first_quartile - _FAR * spread) & (z <= third_quartile + _FAR * spread)]
    low = shown[0] - sigma
    high = shown[-1] + sigma
    bin_width = 2 * spread / z.size ** (1 / 3)  # Freedman and Diaconis's
    return np.linspace(low, high, 1 + min(max(math.ceil((high - low) / bin_width), 1), _MOST_BINS))


def _marginal(model: FittedModel, sigma: Array, x: Array) -> Array:
    """Return the mean density at each x of the elements in the middles of equal shares, in order of sigma."""
    count = min(sigma.size, _MOST_AVERAGED)
    chosen = np.argsort(sigma, kind="stable")[((np.arange(count) + 0.5) * (sigma.size / count)).astype(int)]
    model = model.rearranged(lambda values: values[chosen, None])
    model.observed = model.observed._replace(z=vectors_of(np.tile(x, (count, 1)), None, None))
    return np.exp(model.statistic(LOG_DENSITY)).mean(axis=0)  # type: ignore[no-any-return]


def prior(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Draw the data's histogram, the fitted marginal density, which should follow it, and the prior.

    Parameters
    ----------
    posterior : Posterior
        What `empirical_bayes` returned for one vector. Far outliers are left out of the picture.
    ax : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on. The prior's atoms, and components too narrow to draw, are stems labelled with their weights.

    Examples
    --------
    >>> from fastnmm import empirical_bayes, normal, plot
    >>> ax = plot.prior(empirical_bayes(normal(100, sigma=2, rng=0), sigma=1))
    """
    z, sigma, model = _sample(posterior)
    edges = _edges(z, float(np.median(sigma)))
    histogram = np.histogram(z, edges)[0] / z.size / np.diff(edges)
    x, spacing = np.linspace(edges[0], edges[-1], _CURVE_POINTS, retstep=True)
    marginal = _marginal(model, sigma, x)

    fitted = cast(Prior, Posterior(model).prior)  # a list only with an axis
    is_wide = fitted.sds > spacing
    with np.errstate(over="ignore"):  # far from a narrow component, whose density there is 0
        bells = np.exp(-0.5 * ((x[:, None] - fitted.means[is_wide]) / fitted.sds[is_wide]) ** 2)
    smooth_part = bells @ (fitted.weights[is_wide] / fitted.sds[is_wide]) / math.sqrt(2 * math.pi)

    ax = _axes(ax)
    ax.stairs(histogram, edges, fill=True, color="0.8", label="data")
    ax.plot(x, marginal, color="C0", label="fitted marginal")
    ax.plot(x, smooth_part, color="C1", label="prior")

    data_height = max(histogram.max(), marginal.max())
    top = 1.1 * float(np.clip(smooth_part.max(), data_height, 2 * data_height))  # a peak must not flatten the data
    atoms, index = np.unique(fitted.means[~is_wide], return_inverse=True)
    for place, weight in zip(atoms, np.bincount(index, fitted.weights[~is_wide]), strict=True):
        if weight >= _LEAST_ATOM and edges[0] <= place <= edges[-1]:
            height = 0.9 * top * weight
            ax.plot([place, place], [0, height], "o-", color="C1", markevery=[1], markersize=4)
            ax.annotate(f"{weight:.0%}", (place, height), (4, 3), textcoords="offset points")
    ax.set(xlabel="z, and the means", ylabel="density", xlim=(edges[0], edges[-1]), ylim=(0, top))
    ax.legend(loc="upper right")
    return ax
