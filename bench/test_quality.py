import pytest

from bench.table import FIGURES

# Floors that are known to be missed, with the cause. Each is still measured, and fails here once it is met.
UNMET = {"boxes on a blank image, the worst shape": "the gates keep so much of a broad box that the rest is not clear"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("figure", FIGURES, ids=lambda figure: figure.key)
def test_quality(figure, real_data, results, request):
    if figure.needs_real_data and real_data is None:
        pytest.skip("no folder of real pairs was given with --real")
    value = figure.measure(real_data) if figure.needs_real_data else figure.measure()
    results.add_quality(figure, value)
    if figure.name in UNMET:
        request.applymarker(pytest.mark.xfail(reason=UNMET[figure.name], strict=True))
    assert figure.reaches(value, figure.floor)
