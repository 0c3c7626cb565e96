import pytest

from bench.table import FIGURES


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("figure", FIGURES, ids=lambda figure: figure.key)
def test_quality(figure, real_data, results):
    if figure.needs_real_data and real_data is None:
        pytest.skip("no folder of real pairs was given with --real")
    value = figure.measure(real_data) if figure.needs_real_data else figure.measure()
    results.add_quality(figure, value)
    assert figure.reaches(value, figure.floor)
