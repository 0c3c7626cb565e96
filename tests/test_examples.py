"""The examples run and show what they claim, and the plots draw what they are given."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import fastnmm as nm
from fastnmm import plot

from .conftest import sparse

ROOT = Path(__file__).parent.parent


@pytest.fixture
def rows_printed_by(capsys, monkeypatch, tmp_path):
    def run(name):
        monkeypatch.setattr("sys.argv", [name, str(tmp_path / "picture.png")])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        lines = capsys.readouterr().out.splitlines()[1:]
        return [[float(number) for number in re.findall(r"-?\d[\d.]*(?:e\+\d+)?", line)] for line in lines]

    return run


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_demo(rows_printed_by, tmp_path):
    (_, *shrunk, _), (*denoised, _), _, (_, peak, _, bound, _) = rows_printed_by("demo")
    for sure, error in shrunk, denoised:
        assert sure == pytest.approx(error, rel=0.1)
    assert 5.5 < peak < bound + 1
    assert (tmp_path / "picture.png").exists()


def test_steins_paradox(rows_printed_by):
    _, raw, exact, simulated, _, oracle = np.transpose(rows_printed_by("steins_paradox"))
    assert ((oracle < exact) & (exact < raw)).all()
    assert_allclose(simulated, exact, atol=0.06)


def test_sparse_means(rows_printed_by):
    assert_allclose(rows_printed_by("sparse_means")[-1], [500, 7, 836, 7414, 646], rtol=0.01)


def test_maxima(rows_printed_by):
    rows = rows_printed_by("maxima")
    assert rows[-1][:3] == [1e9, 6.438, 6.088]
    assert all(max(row[2:]) < row[1] for row in rows[:5])


def test_regression(rows_printed_by):
    _, fit, truth = np.transpose(rows_printed_by("regression"))
    assert_allclose(fit, truth, atol=0.1)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in nm.__all__ + plot.__all__ if not re.search(rf"[`.]{name}\b", reference)] == []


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
