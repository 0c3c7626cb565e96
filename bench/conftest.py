from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bench import report


@dataclass
class Results:
    speed: list = field(default_factory=list)
    quality: list = field(default_factory=list)
    are_saved: bool = False

    def add_speed(self, row, figures):
        self.speed.append((row, figures))
        if self.are_saved:
            report.save(row.key, figures | {"machine": report.machine()})

    def add_quality(self, figure, value):
        self.quality.append((figure, value))
        if self.are_saved:
            report.save(figure.key, float(value))


RESULTS = Results()

collect_ignore = ["gpu.py"]  # a script that needs CuPy, which the search for doctests would import


def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="run each race once at a tiny size, and judge only quality")
    parser.addoption("--real", type=Path, help="a folder of noisy and clean pairs: microscopy/, photos/ and sound/")
    parser.addoption("--write-docs", action="store_true", help="save the figures, and rewrite the docs' tables")
    parser.addoption("--missing", action="store_true", help="run only the rows that have no saved figure")
    parser.addoption("--seconds", type=float, default=3, help="how long to repeat each race, beyond three rounds")


def pytest_collection_modifyitems(config, items):
    RESULTS.are_saved = config.getoption("--write-docs")
    if config.getoption("--missing"):
        saved = report.load()
        items[:] = [item for item in items if _key_of(item) not in saved]


def _key_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    entry = parameters.get("row") or parameters.get("figure")
    return entry and entry.key


@pytest.fixture
def seconds_a_row(request):
    return request.config.getoption("--seconds")


@pytest.fixture
def tiny(request):
    return request.config.getoption("--tiny")


@pytest.fixture
def real_data(request):
    return request.config.getoption("--real")


@pytest.fixture
def results():
    return RESULTS


def pytest_terminal_summary(terminalreporter, config):
    for skipped in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"{skipped.longrepr[2]}: {skipped.head_line}", yellow=True)
    terminalreporter.write_line(report.for_terminal(RESULTS))
    if config.getoption("--write-docs"):
        terminalreporter.write_line(report.write_docs())
