import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "interval_coverage.py"


@pytest.mark.slow
def test_intervals_cover_and_are_short(capsys):
    runpy.run_path(str(EXAMPLE))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [[noise, prior] for noise in ("normal", "t(3)") for prior in ("auto", "normal")]
    for _, _, coverage, _, _, width in rows:
        assert 0.85 < float(coverage) < 0.98
        assert float(width) < 3.29
