"""Writing tables into the docs. Like the benchmarks of many cores, this needs only the package's own dependencies."""

import importlib.metadata
import platform
from pathlib import Path

import llvmlite.binding
import numba

from fastnmm._engine import tasks

ROOT = Path(__file__).parent.parent
PERFORMANCE = ROOT / "docs" / "performance.md"


def line(cells):
    return f"| {' | '.join(cells)} |"


def markdown(heading, rows):
    return "\n".join(line(cells) for cells in [heading, ["---"] * len(heading), *rows])


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def machine(*peers):
    """Describe this machine, with the versions of numba, NumPy and any other packages that are named."""
    features = llvmlite.binding.get_host_cpu_features()
    vectors = next((name.upper() for name in ("avx512f", "avx2", "neon") if features.get(name)), "basic SIMD")
    target = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "numpy", *peers))
    return (
        f"Measured on {tasks.thread_count(None)} {platform.machine()} cores (`{target}`, {vectors}) "
        f"with Python {platform.python_version()}, {versions}."
    )


def write(page, name, table):
    """Replace what stands between the page's comments `<!-- name -->` and `<!-- end -->`."""
    before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"{page} has no place marked for the table {name!r}")
    page.write_text(f"{before}{start}{table}\n{end}{after}", encoding="utf-8")
