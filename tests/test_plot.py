import dask.array as da
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastnmm as nm
from fastnmm import plot
from tests.conftest import sparse


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_plot_sure_curve(rng):
    z = sparse(rng, 500)
    curve, mark = plot.sure_curve(z, 1).lines
    assert_allclose(mark.get_xydata(), [nm.sure_threshold(z, 1)])
    assert_allclose(curve.get_ydata().min(), mark.get_ydata())


def test_plot_risks():
    result = nm.simulate_risk({"a": nm.james_stein, "b": nm.sure_shrink}, np.ones(20), 1, rng=0)
    ax = pyplot.subplot()
    assert plot.risks(result, ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == list(result.risk.values())
    assert len(plot.risks(nm.simulate_risk(nm.james_stein, np.ones(20), 1, rng=0)).patches) == 1


def test_plot_risks_groups_the_bars_by_loss():
    losses = {"worst": lambda estimate, mu: np.abs(estimate - mu).max(), "bias": lambda estimate, mu: estimate[0] - 1}
    estimators = {"a": nm.james_stein, "b": nm.sure_shrink}
    result = nm.simulate_risk(estimators, np.ones(20), 1, loss=losses, replicates=20, rng=0)
    ax = plot.risks(result)
    keys = [(estimator, loss) for loss in losses for estimator in estimators]
    assert [label.get_text() for label in ax.get_yticklabels()] == [": ".join(key) for key in keys]
    assert [bar.get_width() for bar in ax.patches] == [result.risk[key] for key in keys]
    assert len({bar.get_facecolor() for bar in ax.patches}) == 2

    alone = nm.simulate_risk(nm.james_stein, np.ones(20), 1, loss=losses, replicates=20, rng=0)
    assert [bar.get_width() for bar in plot.risks(alone).patches] == list(alone.risk.values())


def test_plot_maxima():
    bound, mean, drawn = plot.maxima([1e3, 10], rng=0).lines
    assert_allclose([bound.get_ydata(), mean.get_ydata()], [[2.146, 3.717], [1.539, 3.241]], atol=1e-3)
    assert_array_equal(drawn.get_xdata(), np.repeat([10, 1000], 5))


def test_plot_denoised(rng):
    x = rng.standard_normal((20, 30, 3))
    x[0, 0] = np.nan
    assert_array_equal(plot.denoised(x[1, :, 0], x[2, :, 0]).lines[1].get_ydata(), x[2, :, 0])
    for image in x, x[..., 0]:
        assert [panel.get_array().shape for panel in plot.denoised(image, image / 2).images] == [image.shape] * 3
    with pytest.raises(ValueError, match="estimate has shape"):
        plot.denoised(x, x[1:])


def test_plot_shrinkage(rng):
    z = np.append(sparse(rng, 100), [np.nan, 5, 5])
    sigma = np.append(rng.uniform(0.5, 2, 100), [1, 0, np.inf])
    posterior = nm.empirical_bayes(z, sigma)
    ax = plot.shrinkage(posterior)
    order = np.argsort(z[:100])
    assert_array_equal(ax.lines[0].get_xydata().T, [z[order], posterior.mean()[order]])
    ends = np.array(ax.collections[0].get_segments())[:, :, 1].T
    assert_array_equal(ends, np.array(posterior.interval())[:, order])


def test_plot_shrinkage_of_much_data_keeps_the_extremes(rng):
    z = sparse(rng, 50_000)
    drawn = plot.shrinkage(nm.empirical_bayes(da.from_array(z, 20_000), 1)).lines[0].get_xdata()
    assert drawn.size <= 2000
    assert_array_equal(drawn[[0, -1]], [z.min(), z.max()])


def test_plot_shrinkage_makes_room_for_the_bulk_beside_an_outlier(rng):
    z = sparse(rng, 100)
    assert plot.shrinkage(nm.empirical_bayes(z, 1)).get_xscale() == "linear"
    ax = plot.shrinkage(nm.empirical_bayes(np.append(z, 1e6), 1))
    assert ax.get_xscale() == ax.get_yscale() == "symlog"


def test_plot_prior(rng):
    z = np.append(sparse(rng, 2000), 1e6)
    ax = plot.prior(nm.empirical_bayes(z, 1, prior=nm.Prior([0.75, 0.25], [0, 3], [0, 2])))
    marginal, smooth_part, atom = ax.lines
    x = marginal.get_xdata()
    assert_allclose(marginal.get_ydata(), 0.75 * stats.norm.pdf(x) + 0.25 * stats.norm.pdf(x, 3, np.sqrt(5)))
    assert_allclose(smooth_part.get_ydata(), 0.25 * stats.norm.pdf(x, 3, 2))
    assert_array_equal(atom.get_xdata(), 0)
    assert ax.texts[0].get_text() == "75%"
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights @ np.diff(edges), 2000 / 2001)


@pytest.mark.parametrize("draw", [plot.prior, plot.shrinkage])
def test_plots_of_awkward_posteriors(draw):
    for z in [2.0], [3.0] * 5, [-100.0, 100.0]:
        low, high = draw(nm.empirical_bayes(z, 1)).get_xlim()
        assert low < min(z) <= max(z) < high
    with pytest.raises(ValueError, match="2 vectors"):
        draw(nm.empirical_bayes(np.eye(2), 1, axis=0))
    with pytest.raises(ValueError, match="nothing to draw"):
        draw(nm.empirical_bayes([1.0], 0))
    with pytest.raises(TypeError, match="what empirical_bayes returns"):
        draw(np.ones(3))
