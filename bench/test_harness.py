"""The benchmark's own measures can fail."""

import numpy as np
import pytest

from bench import table
from bench.table import MB, Race
from bench.test_speed import peak_memory


def test_a_temporary_copy_shows_in_the_memory_figure():
    z = np.ones(10 * MB // 8)

    def through_a_copy(out=None):
        return np.negative(z.copy(), out=out)

    def directly(out=None):
        return np.negative(z, out=out)

    assert peak_memory(Race(through_a_copy, directly, into=through_a_copy)) >= 10 * MB
    assert peak_memory(Race(directly, directly, into=directly)) < MB


@pytest.mark.parametrize("fault", [0, np.nan])
def test_growth_sees_a_fault_at_the_end_of_a_long_result(monkeypatch, fault):
    def check(call):
        monkeypatch.setattr(table, "ROWS", [])
        table.growth("negative", call, memory=lambda z: None)
        race = table.ROWS[0].prepare(10**6)
        race.agree(race.ours(), race.peer())

    def stops_early(z):
        return np.where(np.arange(z.size) < 998_000, -z, fault)

    check(np.negative)
    with pytest.raises(AssertionError):
        check(stops_early)
