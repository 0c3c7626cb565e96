from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bench import report, rows  # noqa: F401 (importing the rows fills the table)


@dataclass
class Results:
    speed: list = field(default_factory=list)
    quality: list = field(default_factory=list)


RESULTS = Results()

collect_ignore = ["gpu.py"]  # a script that needs CuPy, which the search for doctests would import


def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="run each race once at a tiny size, and judge only quality")
    parser.addoption("--real", type=Path, help="a folder of noisy and clean pairs: microscopy/, photos/ and sound/")
    parser.addoption("--write-docs", action="store_true", help="rewrite the tables and the chart of the docs")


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
        report.write_docs(RESULTS)
