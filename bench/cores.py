"""Time each large call on 1, 2, 4, ... cores. The floors are for 16, and are judged only where there are that many.

It needs only the package's own dependencies. To measure on one machine and write the docs on another, give
`--save FILE` on the first, and `--load FILE --write-docs` on the second.
"""

import argparse
import functools
import json
import sys
import time
import traceback
from pathlib import Path

import numba

from bench import large_calls, pages
from fastnmm._engine import tasks

JUDGED_ON = 16  # cores
PRANGE_FLOOR = 0.9  # the time of a `prange` loop over ours, for thresholds and sums

LEAST_SECONDS = 0.3  # for which each call is repeated
LONG_CALL = 2  # seconds; a longer call is timed only once
PAUSE = 0.06  # seconds, since OpenMP's threads spin after a loop


def best_time(call):
    time.sleep(PAUSE)
    times = []
    while sum(times) < LEAST_SECONDS or (len(times) < 3 and sum(times) < LONG_CALL):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def measure(large_call, data, cores):
    """Return the call's seconds on each number of cores, and those of its `prange` loop on the most."""
    call = large_call.prepare(data)
    call(workers=cores[-1])  # compiles
    figures = {"seconds": [best_time(functools.partial(call, workers=count)) for count in cores], "prange": None}
    if large_call.prange:
        numba.set_num_threads(cores[-1])
        loop = large_call.prange(data)
        loop()
        figures["prange"] = best_time(loop)
    return figures


def shortfall(large_call, cores, figures):
    """Return how a call misses its floor, or None."""
    if cores[0] != 1 or JUDGED_ON not in cores:
        return None
    seconds = figures["seconds"]
    speed_up = seconds[0] / seconds[cores.index(JUDGED_ON)]
    if large_call.floor and speed_up < large_call.floor:
        return f"a speed-up of {speed_up:.1f} is below the floor of {large_call.floor}"
    if large_call.prange and figures["prange"] / seconds[-1] < PRANGE_FLOOR:
        return f"{figures['prange'] / seconds[-1]:.2f} of a prange loop's speed is below the floor of {PRANGE_FLOOR}"
    return None


def heading(cores):
    return ["call", *(f"on {count}" for count in cores), "speed-up", "floor"]


def cells(large_call, figures):
    seconds = figures["seconds"]
    speed_up, floor = f"{seconds[0] / seconds[-1]:.1f}×", f"{large_call.floor}×" if large_call.floor else ""
    if large_call.prange:
        speed_up += f" ({figures['prange'] / seconds[-1]:.2f} of `prange`)"
        floor = f"({PRANGE_FLOOR})"
    return [large_call.name, *map(pages.duration, seconds), speed_up, floor]


def measure_all(calls, scale, cores, saved):
    """Print each row as it is measured, and return the run. A row that raises is left out, and the rest go on."""
    run = {"machine": pages.machine(), "scale": scale, "cores": cores, "rows": {}}
    data = large_calls.Data(scale)
    print(f"{run['machine']}\n\n{pages.markdown(heading(cores), [])}", flush=True)
    for call in calls:
        try:
            run["rows"][call.name] = measure(call, data, cores)
        except Exception:
            traceback.print_exc(limit=-3)
            continue
        print(pages.line(cells(call, run["rows"][call.name])), flush=True)
        if saved:
            saved.write_text(json.dumps(run, indent=1))
    return run


def load(paths):
    """Return saved runs as one. A later file's rows replace an earlier one's."""
    run, *later = (json.loads(path.read_text()) for path in paths)
    for other in later:
        if (other["cores"], other["scale"]) != (run["cores"], run["scale"]):
            sys.exit("The saved runs differ in their cores or their scale.")
        run["rows"] |= other["rows"]
    return run


def write_docs(run):
    if run["scale"] != 1:
        sys.exit("--write-docs needs the rows at their full size.")
    rows = [cells(call, run["rows"][call.name]) for call in large_calls.LARGE_CALLS if call.name in run["rows"]]
    pages.write(pages.PERFORMANCE, "cores", f"{run['machine']}\n\n{pages.markdown(heading(run['cores']), rows)}")


def problems(calls, run):
    for call in calls:
        if call.name not in run["rows"]:
            yield f"{call.name}: it was not measured"
        elif run["scale"] == 1 and (missed := shortfall(call, run["cores"], run["rows"][call.name])):
            yield f"{call.name}: {missed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    large_calls.add_arguments(parser)
    powers_of_two = [2**power for power in range(tasks.thread_count(None).bit_length())]
    parser.add_argument("--cores", type=int, nargs="+", default=powers_of_two, help="the numbers of cores to use")
    parser.add_argument("--save", type=Path, help="keep the figures in this JSON file, after each row")
    parser.add_argument("--load", type=Path, nargs="+", help="read the figures from saved files, and time nothing")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the table in docs/performance.md")
    options = parser.parse_args()
    if options.write_docs and options.phrases:
        parser.error("--write-docs needs every row: --save each part, and then --load them all")

    calls = large_calls.chosen(options.phrases)
    run = load(options.load) if options.load else measure_all(calls, options.scale, sorted(options.cores), options.save)
    if options.write_docs:
        write_docs(run)
    if run["cores"][0] != 1 or JUDGED_ON not in run["cores"] or run["scale"] != 1:
        print(f"No floor was judged: that takes 1 and {JUDGED_ON} cores, and the full size. Try bench.serial.")
    sys.exit("\n".join(problems(calls, run)) or None)


if __name__ == "__main__":
    main()
