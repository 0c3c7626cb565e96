import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import fastnmm as nm
from fastnmm import plot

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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", heading) for heading in headings)
    return {re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in texts}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
