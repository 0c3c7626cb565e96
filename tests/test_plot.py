import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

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
