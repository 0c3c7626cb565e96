"""The tables of a run. The terminal gets them with floors and goals, and the docs with the figures alone."""

import functools
import importlib.metadata
import itertools
import platform
import re
from pathlib import Path

import llvmlite.binding
import numba
from matplotlib.figure import Figure

from fastnmm._engine import tasks

DOCS = Path(__file__).parent.parent / "docs"


def _markdown(heading, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _times(ratio):
    return f"{ratio:.3g}×" + (" (slower)" if ratio < 1 else "")


def _verdict(above_floor, at_goal):
    return "goal" if at_goal else "floor" if above_floor else "BELOW FLOOR"


def _machine():
    features = llvmlite.binding.get_host_cpu_features()
    vectors = next((name.upper() for name in ("avx512f", "avx2", "neon") if features.get(name)), "basic SIMD")
    target = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    packages = "numba", "numpy", "PyWavelets", "scikit-image", "dask"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"Measured on {tasks.thread_count(None)} cores of an {platform.machine()} CPU with {vectors}, compiled for "
        f"`{target}`, under {platform.system()}.\nPython {platform.python_version()}, {versions}."
    )


SPEED = ["work", "time", "peer", "ratio", "memory"]
TARGETS = ["floor", "goal", "reached"]


def _speed_cells(row, figures):
    memory = "" if figures["memory"] is None else f"{figures['memory']:.0%}"
    return [row.work, _duration(figures["seconds"]), row.peer, _times(figures["ratio"]), memory]


def _target_cells(entry, reaches):
    goal = "" if entry.goal is None else f"{entry.goal:g}"
    return [f"{entry.floor:.3g}", goal, _verdict(reaches(entry.floor), entry.goal is not None and reaches(entry.goal))]


def _quality_tables(results, with_targets):
    tables = []
    for title, entries in itertools.groupby(results.quality, lambda entry: entry[0].table):
        rows = []
        for figure, value in entries:
            targets = _target_cells(figure, functools.partial(figure.reaches, value))
            rows.append([figure.name, f"{value:.3g}", *(targets if with_targets else [])])
        tables.append(_markdown([title, "value", *(TARGETS if with_targets else [])], rows))
    return "\n\n".join(tables)


def for_terminal(results):
    speed = [_speed_cells(row, figures) + _target_cells(row, figures["ratio"].__ge__) for row, figures in results.speed]
    parts = [_machine(), _markdown(SPEED + TARGETS, speed)] if speed else []
    return "\n\n".join([*parts, _quality_tables(results, with_targets=True)])


def _charted(results):
    """Return, for each work, its strongest peer that is not ourselves."""
    strongest = {}
    for row, figures in _worth_showing(results):
        if not row.peer.startswith(("itself", "our ", "the same, cache")):
            entry = figures["ratio"], row.name
            strongest[row.work] = min(strongest.get(row.work, entry), entry)
    return list(strongest.values())


def _chart(results):
    ratios, names = zip(*_charted(results)[::-1], strict=True)
    figure = Figure(figsize=(10, 1 + 0.2 * len(names)), layout="constrained")
    ax = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    ax.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    ax.set(xscale="log", xlabel="the peer's time over ours")
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.tick_params(axis="y", labelsize=8)
    ax.margins(y=0.01)
    figure.savefig(DOCS / "performance.png", dpi=100)


def _worth_showing(results):
    """Return each call's smallest and largest work, against its strongest peer, less the rows on growth."""
    by_call = {}
    for row, figures in results.speed:
        if not row.peer.endswith(("per element", "per sample")):
            call = re.sub(r", 10[⁰¹²³⁴⁵⁶⁷⁸⁹]+(?=,|$)", "", row.work)
            by_call.setdefault(call, []).append((row, figures))
    shown = []
    for entries in by_call.values():
        sizes = [row.size for row, _ in entries]
        for size in sorted({min(sizes), max(sizes)}):
            shown.append(
                min((entry for entry in entries if entry[0].size == size), key=lambda entry: entry[1]["ratio"])
            )
    return shown


def write_docs(results):
    speed = _markdown(SPEED, [_speed_cells(row, figures) for row, figures in _worth_showing(results)])
    tables = {"speed": f"{_machine()}\n\n{speed}", "quality": _quality_tables(results, with_targets=False)}
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        text = f"{before}{start}{table}\n{end}{after}"
    page.write_text(text, encoding="utf-8")
    _chart(results)
