import numpy as np
import pytest

from .quality import ROWS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "floor", "goal", "measure"), ROWS, ids=[row[0] for row in ROWS])
def test_quality(name, floor, goal, measure, tiny, results):
    gain = measure(64 if tiny else None)
    assert np.isfinite(gain)
    if not tiny:
        results.quality.append((name, gain, floor, goal))
        assert gain > floor
