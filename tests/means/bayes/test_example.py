import runpy
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot


def test_the_ranking_by_posterior_mean_delivers_most_and_what_it_promises(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["ranking", str(tmp_path / "picture.png")])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "ranking.py"))
    pyplot.close("all")
    lines = capsys.readouterr().out.splitlines()[1:4]
    promised, delivered = np.array([line.split()[-2:] for line in lines], float).T
    assert delivered.argmax() == 2
    assert promised[2] == pytest.approx(delivered[2], rel=0.15)
    assert promised[0] > 2 * delivered[0]
    assert (tmp_path / "picture.png").exists()


def test_the_list_of_discoveries_keeps_its_promise_only_with_df(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "discoveries.py"))
    lines = capsys.readouterr().out.splitlines()[1:3]
    as_known, (found, expected, wrong) = np.array([line.split()[-3:] for line in lines], float)
    assert as_known[2] > 0.2 * as_known[0]
    assert found > 200
    assert wrong <= expected + 2 * np.sqrt(expected)
