"""The tables and the chart of a run."""

import importlib.metadata
import platform
import re
from pathlib import Path

import llvmlite.binding
import numba
from matplotlib.figure import Figure

from fastnmm._engine import pool

DOCS = Path(__file__).parent.parent / "docs"


def _markdown(heading, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def _times(ratio):
    return f"{ratio:.3g}×" + (" (slower)" if ratio < 1 else "")


def _verdict(value, floor, goal):
    return "**below floor**" if value < floor else "met" if goal is None else "goal" if value >= goal else "floor"


def _machine():
    features = llvmlite.binding.get_host_cpu_features()
    vectors = next((name.upper() for name in ("avx512f", "avx2", "neon") if features.get(name)), "basic SIMD")
    target = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    packages = "numba", "numpy", "PyWavelets", "scikit-image", "dask"
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return (
        f"Measured on {pool.thread_count(None)} cores of an {platform.machine()} CPU with {vectors}, compiled for "
        f"`{target}`, under {platform.system()}.\nPython {platform.python_version()}, {versions}."
    )


def _main_ratios(results):
    """Without the rows that only check other sizes, or have no goal."""
    return [(row, figures["ratio"]) for row, figures in results.speed if row.goal and (row.floor, row.goal) != (1, 2)]


def tables(results):
    speed = [
        [
            row.work,
            _duration(figures["seconds"]),
            f"{row.size / figures['seconds'] / 1e6:,.0f}" if row.size / figures["seconds"] > 1e6 else "",
            row.peer,
            _times(figures["ratio"]),
            f"{row.floor:.2g}",
            f"{row.goal:g}" if row.goal else "",
            _verdict(figures["ratio"], row.floor, row.goal),
            "" if figures["memory"] is None else f"{figures['memory']:.0%}",
        ]
        for row, figures in results.speed
    ]
    ratios = [
        [row.work, row.peer, _times(ratio), _verdict(ratio, row.floor, row.goal)]
        for row, ratio in _main_ratios(results)
    ]
    quality = [
        [figure.table, figure.name, f"{value:.3g}", f"{figure.floor:g}", str(figure.goal or "")]
        for figure, value in results.quality
    ]
    heading = ["work", "time", "million/s", "peer", "ratio", "floor", "goal", "reached", "memory"]
    return {
        "speed": f"{_machine()}\n\n{_markdown(heading, speed)}",
        "ratios": _markdown(["work", "peer", "ratio", "reached"], ratios),
        "quality": _markdown(["table", "figure", "value", "floor", "goal"], quality),
    }


def _chart(results):
    shown = _main_ratios(results)[::-1]
    figure = Figure(figsize=(10, 1 + 0.27 * len(shown)), layout="constrained")
    ax, names = figure.subplots(), [row.name for row, _ in shown]
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for _, ratio in shown]
    ax.barh(names, [ratio - 1 for _, ratio in shown], left=1, color=colours, height=0.6)
    ax.plot([row.floor for row, _ in shown], names, "k|", label="floor")
    ax.plot([row.goal for row, _ in shown], names, "k.", label="goal")
    ax.set(xscale="log", xlabel="the peer's time over ours")
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.tick_params(axis="y", labelsize=8)
    ax.margins(y=0.01)
    ax.legend(loc="lower right")
    figure.savefig(DOCS / "performance.png", dpi=100)


def write_docs(results, parts):
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, table in tables(results).items():
        if name in parts:
            text = re.sub(f"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", f"{table}\n", text)
    page.write_text(text, encoding="utf-8")
    if "chart" in parts:
        _chart(results)
