"""The benchmark's own measures can fail, and its tables say what was measured."""

import numpy as np
import pytest

from bench import pages, report, table
from bench.headlines import QUALITY_HEADLINES, SPEED_HEADLINES
from bench.table import MB, Race, Row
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


def test_the_readme_asks_for_rows_that_exist():
    assert set(SPEED_HEADLINES) <= {row.work for row in table.ROWS}
    assert {key for keys in QUALITY_HEADLINES.values() for key in keys} <= {figure.key for figure in table.FIGURES}


def test_parts_of_a_run_add_up_and_the_readme_shows_the_worst_case(monkeypatch, tmp_path):
    page = tmp_path / "page.md"
    readme = tmp_path / "README.md"
    for path in page, readme:
        path.write_text("before\n<!-- speed -->\nold\n<!-- end -->\nafter\n")
    races = [("`f`, large", "weak", 100, 50), ("`f`, large", "strong", 100, 5), ("`f`, small", "strong", 1, 0.5)]
    rows = [Row(work, peer, size, 0, None, print) for work, peer, size, _ in races]
    monkeypatch.setattr(pages, "PERFORMANCE", page)
    replaced = {"README": readme, "SAVED": tmp_path / "saved.json", "ROWS": rows, "SPEED_HEADLINES": ["`f`, large"]}
    for name, value in replaced.items():
        monkeypatch.setattr(report, name, value)

    for row, (*_, ratio) in zip(rows, races, strict=True):
        report.save(row.key, {"seconds": 0.002, "ratio": ratio, "memory": None, "machine": "A machine."})
    report.write_docs()
    expected = "| `f`, large | 2 ms | strong | 5× | 0.5× (slower): small |\n<!-- end -->\nafter\n"
    assert readme.read_text(encoding="utf-8").endswith(expected)
    assert "old" not in page.read_text(encoding="utf-8")
