import re
import runpy
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import fastnmm as nm

EXAMPLE = Path(__file__).parents[2] / "examples" / "heteroscedastic_study.py"


def test_the_study_has_the_known_risks_and_resumes(capsys, monkeypatch, tmp_path):
    def run():
        runpy.run_path(str(EXAMPLE))
        return capsys.readouterr().out

    monkeypatch.setattr("sys.argv", ["study", str(tmp_path)])
    table = run()
    raw, sure, bayes = np.reshape(re.findall(r"([\d.]+) ±", table), (6, 3)).astype(float).T
    assert_allclose(raw, [0.55, 0.55, 0.55, 1 / 8, 0.3, 0.55], rtol=0.02)  # the mean of A
    bayes_risk = 1 - np.log(2 / 1.1) / 0.9  # the mean of A / (A + 1), in the first design
    assert bayes_risk < sure[0] < 1.06 * bayes_risk
    assert (np.maximum(sure, bayes) < raw).all()

    starts, simulate = [], nm.simulate_risk
    monkeypatch.setattr(
        nm, "simulate_risk", lambda *given, **rest: starts.append(rest["start"]) or simulate(*given, **rest)
    )
    (tmp_path / "two groups, 500 to 750.npy").unlink()
    assert run() == table
    assert starts == [500]
