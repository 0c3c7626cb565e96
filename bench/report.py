"""The tables of the benchmark. The terminal gets a run's figures with their floors, and the docs get the saved ones.

Figures are saved in `results.json` one by one, so a run can be made in parts. `python -m bench.report` writes the docs
from that file, and measures nothing.
"""

import functools
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from bench import pages, rows  # noqa: F401 (importing the rows fills the table)
from bench.headlines import QUALITY_HEADLINES, SPEED_HEADLINES
from bench.table import FIGURES, ROWS

SAVED = Path(__file__).with_name("results.json")
README = pages.ROOT / "README.md"


def machine():
    return pages.machine("PyWavelets", "scikit-image")


def load():
    """Return the saved figures of each row and each measure of quality, by its name."""
    return json.loads(SAVED.read_text(encoding="utf-8")) if SAVED.exists() else {}


def save(name, figures):
    """Add to the saved figures, and drop those of rows that no longer exist."""
    saved = load() | {name: figures}
    current = {entry.key: saved[entry.key] for entry in ROWS + FIGURES if entry.key in saved}
    lines = (f"{json.dumps(key, ensure_ascii=False)}: {json.dumps(value)}" for key, value in current.items())
    SAVED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _number(value):
    return f"{float(f'{value:.3g}'):,g}".replace("-", "−")


def _times(ratio):
    return f"{_number(ratio)}×" + (" (slower)" if ratio < 1 else "")


def _speed_cells(row, figures):
    return [row.work, pages.duration(figures["seconds"]), row.peer, _times(figures["ratio"])]


def _target_cells(entry, reaches):
    at_goal = entry.goal is not None and reaches(entry.goal)
    verdict = "goal" if at_goal else "floor" if reaches(entry.floor) else "BELOW FLOOR"
    return [f"{entry.floor:.3g}", "" if entry.goal is None else f"{entry.goal:g}", verdict]


SPEED = ["work", "time", "peer", "ratio"]
TARGETS = ["floor", "goal", "reached"]


def _by_table(quality):
    tables = {}
    for figure, value in quality:
        tables.setdefault(figure.table, []).append((figure, value))
    return tables.items()


def _judged_table(title, entries):
    lines = [
        [figure.name, _number(value), *_target_cells(figure, functools.partial(figure.reaches, value))]
        for figure, value in entries
    ]
    return pages.markdown([title, "value", *TARGETS], lines)


def _summary_table(title, entries):
    """Put the figures "X, the worst" and "X, percent harmed" in the row of "X, mean"."""
    cells = {figure.name: {"value": _number(value)} for figure, value in entries}
    for name in list(cells):
        named = re.fullmatch(r"(.*), (?:the (worst)(?: shape)?|(percent harmed))", name)
        if named and f"{named[1]}, mean" in cells:
            cells[f"{named[1]}, mean"][named[2] or named[3]] = cells.pop(name)["value"]
    columns = [name for name in ("value", "worst", "percent harmed") if any(name in own for own in cells.values())]
    lines = [[name, *(own.get(column, "") for column in columns)] for name, own in cells.items()]
    return pages.markdown([title, *columns], lines)


def for_terminal(results):
    lines = []
    for row, figures in results.speed:
        memory = "" if figures["memory"] is None else f"{figures['memory']:.0%}"
        lines.append([*_speed_cells(row, figures), memory, *_target_cells(row, figures["ratio"].__ge__)])
    parts = [machine(), pages.markdown([*SPEED, "memory", *TARGETS], lines)] if lines else []
    return "\n\n".join([*parts, *(_judged_table(*table) for table in _by_table(results.quality))])


def _ratio(entry):
    return entry[1]["ratio"]


def _against_strongest_peers(speed):
    """Return, for each work, its race against the strongest peer that is not ourselves."""
    by_work = {}
    for row, figures in speed:
        if not row.is_against_ourselves:
            by_work.setdefault(row.work, []).append((row, figures))
    return [min(races, key=_ratio) for races in by_work.values()]


def _largest_and_worst(races):
    """Return the races of each function's largest work, and of its worst."""
    by_function = {}
    for race in races:
        by_function.setdefault(race[0].function, []).append(race)
    shown = []
    for own in by_function.values():
        largest = max(own, key=lambda race: (race[0].size, -_ratio(race)))
        shown += [race for race in own if race is largest or race is min(own, key=_ratio)]
    return shown


def _chart(races):
    races = races[::-1]
    ratios = [_ratio(race) for race in races]
    figure = Figure(figsize=(10, 1 + 0.19 * len(races)), layout="constrained")
    ax = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    bars = ax.barh([row.name for row, _ in races], [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.6)
    ax.bar_label(bars, [pages.duration(figures["seconds"]) for _, figures in races], padding=3, fontsize=7)
    ax.set(xscale="log", xlabel="the peer's time over ours; the labels give our time")
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.tick_params(axis="y", labelsize=8)
    ax.margins(x=0.15, y=0.01)
    figure.savefig(pages.PERFORMANCE.with_suffix(".png"), dpi=90)


def _write_speed(speed):
    races = _against_strongest_peers(speed)
    machines = "\n".join(dict.fromkeys(figures["machine"] for _, figures in speed))
    table = pages.markdown(SPEED, [_speed_cells(*race) for race in _largest_and_worst(races)])
    memory = max(figures["memory"] or 0 for _, figures in speed)
    summary = f"The highest peak of memory in any row was {memory:.0%} of its [limit](#memory-limits)."
    pages.write(pages.PERFORMANCE, "speed", f"{machines}\n\n{table}\n\n{summary}")
    _chart(races)

    lines = []
    for row, figures in races:
        if row.work in SPEED_HEADLINES:
            worst_row, worst = min((race for race in races if race[0].function == row.function), key=_ratio)
            where = re.sub(r"^`[^`]*`,? ", "", worst_row.work)
            lines.append([*_speed_cells(row, figures), f"{_times(worst['ratio'])}: {where}"])
    pages.write(README, "speed", pages.markdown([*SPEED, "the function's worst ratio"], lines))


def _write_quality(quality):
    pages.write(pages.PERFORMANCE, "quality", "\n\n".join(_summary_table(*table) for table in _by_table(quality)))
    values = {figure.key: _number(value) for figure, value in quality}
    lines = [[name, *(values.get(key, "not measured") for key in keys)] for name, keys in QUALITY_HEADLINES.items()]
    pages.write(README, "quality", pages.markdown(["with default arguments", "mean", "worst case"], lines))


def write_docs():
    """Write the saved figures into the README and the performance page, and return a note on any that are missing."""
    saved = load()
    if speed := [(row, saved[row.key]) for row in ROWS if row.key in saved]:
        _write_speed(speed)
    if quality := [(figure, saved[figure.key]) for figure in FIGURES if figure.key in saved]:
        _write_quality(quality)
    missing = [entry.key for entry in ROWS + FIGURES if entry.key not in saved]
    return f"{len(missing)} rows have no saved figure, such as {missing[:3]}." if missing else "Every row has a figure."


if __name__ == "__main__":
    print(write_docs())
