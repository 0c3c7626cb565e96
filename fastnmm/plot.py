"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

try:
    from matplotlib.axes import Axes
except ImportError as missing:
    raise ImportError("fastnmm.plot needs Matplotlib: install fastnmm with its 'plot' extra") from missing

from fastnmm._inputs import checks
from fastnmm._means import threshold
from fastnmm._random.maxima import gaussian_max, max_bound, max_distribution
from fastnmm._random.simulation import SimulatedRisk

__all__ = ["denoised", "maxima", "risks", "sure_curve"]


def _axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained").add_subplot()


def sure_curve(z: ArrayLike, sigma: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """SURE against the soft threshold, with the minimum marked."""
    best, sure = map(float, threshold.sure_threshold(z, sigma))
    reach = max(1.5 * best, float(threshold.universal_threshold(max(np.size(z), 8), np.max(sigma))))
    ax = _axes(ax)
    ax.plot(*threshold.sure_curve(z, sigma, np.union1d(np.linspace(0, reach, 1000), best)), label="SURE")
    ax.plot(best, sure, "o", label=f"minimum, at {best:.4g}")
    ax.set(xlabel="threshold", ylabel="estimated total squared error")
    ax.legend()
    return ax


def risks(result: SimulatedRisk, *, ax: Axes | None = None) -> Axes:
    """Each estimator's risk from `simulate_risk`, with two standard errors either side."""
    risk, stderr = (field if isinstance(field, dict) else {"estimator": field} for field in result[:2])
    ax = _axes(ax, (6.4, 1.2 + 0.45 * len(risk)))
    bars = ax.barh(range(len(risk)), list(risk.values()), 0.6, xerr=2 * np.array(list(stderr.values())), capsize=3)
    ax.bar_label(bars, fmt="%.4g", padding=4)
    ax.set_yticks(range(len(risk)), [str(name) for name in risk])
    ax.set(xlabel="risk (expected total squared error)", ylim=(len(risk) - 0.5, -0.5))
    ax.margins(x=0.15)
    return ax


def maxima(ns: ArrayLike, *, size: int = 5, rng: Any = None, ax: Axes | None = None) -> Axes:
    """`size` simulated maxima of n standard normals for each n, with their exact mean and the bound √(2 log n)."""
    counts, generator = sorted(checks.count(n, "ns", 1) for n in np.ravel(ns).tolist()), checks.generator(rng)
    ax = _axes(ax)
    ax.plot(counts, [max_bound(n) for n in counts], "k--", label="bound on the mean, √(2 log n)")
    ax.plot(counts, [max_distribution(n).mean() for n in counts], label="exact mean")
    ax.plot(
        np.repeat(counts, size),
        np.ravel([gaussian_max(n, size=size, rng=generator) for n in counts]),
        ".",
        label="simulated",
    )
    ax.set(xscale="log", xlabel="n", ylabel="maximum of n standard normals")
    ax.legend()
    return ax


def _with_gaps(values: ArrayLike) -> Any:
    return np.ma.masked_invalid(np.ma.asarray(values, float)).filled(np.nan)


def denoised(x: ArrayLike, estimate: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """A signal or an image (colour last), its estimate, and what was removed, which should look like plain noise."""
    before, after = _with_gaps(x), _with_gaps(estimate)
    if before.shape != after.shape:
        raise ValueError(f"estimate has shape {after.shape}, but x has {before.shape}")
    if before.ndim not in (1, 2) and before.shape[2:] not in ((3,), (4,)):
        raise ValueError(
            f"x must be a signal, a grey image or a colour image, not of shape {before.shape}; pass a slice"
        )
    removed, titles = before - after, ("input", "estimate", "removed")
    known = np.isfinite(removed)
    low, high, spread = (
        (*np.percentile(after[known], [0.1, 99.9]), 3 * removed[known].std()) if known.any() else (0, 1, 1)
    )
    ax = _axes(ax, (12, 4.5))
    if before.ndim == 1:
        offset = low - 2.5 * spread
        for values, title, colour in zip((before, after, removed + offset), titles, ("0.7", "C0", "C1"), strict=True):
            ax.plot(values, color=colour, linewidth=1.2 if title == "estimate" else 0.6, label=title)
        ax.axhline(offset, color="k", linewidth=0.6, label="zero for what was removed")
        ax.set(xlabel="sample")
        ax.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return ax
    height, width = before.shape[:2]
    panels = [(values - low) / (high - low or 1) for values in (before, after)] + [0.5 + removed / (2 * spread or 1)]
    for at, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        left, shown = at * 1.02 * width, np.nan_to_num(panel[..., :3]) if panel.ndim == 3 else panel
        ax.imshow(shown.clip(0, 1), "gray", vmin=0, vmax=1, extent=(left, left + width, height, 0))
        ax.annotate(title, (left + width / 2, 0), (0, 4), textcoords="offset points", ha="center", va="bottom")
    ax.set(xlim=(0, 3.04 * width), ylim=(height, 0))
    ax.set_axis_off()
    return ax
