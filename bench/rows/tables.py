"""`fastnmm bayes` on a small and a large CSV, each run in a process of its own."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from bench.table import MB, Race, row, same

MEMORY_LIMIT = 2000 * MB
BYTES_IN_RU_MAXRSS = 1 if sys.platform == "darwin" else 1024

# A child's peak memory starts from its parent's, so a small process stands between the benchmarks and the job.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

# The same job on a clean table, all in memory.
WITH_PYARROW = """
import fastnmm, pyarrow as pa, pyarrow.csv as csv
as_typed = csv.ConvertOptions(column_types=dict.fromkeys(["id", "name", "z", "se"], pa.string()))
table = csv.read_csv("in.csv", convert_options=as_typed)
posterior = fastnmm.empirical_bayes(*(table[name].cast(pa.float64()).to_numpy() for name in ("z", "se")))
added = posterior.mean(), posterior.std(), *posterior.interval(), posterior.lfsr()
for name, values in zip(["posterior_mean", "posterior_sd", "lower", "upper", "lfsr"], added):
    table = table.append_column(name, pa.array(values))
csv.write_csv(table, "peer.csv")
"""


def write_table(path, rows):
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, rows)
    z = 3 * (rng.random(rows) < 0.1) + se * rng.standard_normal(rows)
    ids = pc.utf8_lpad(pa.array(np.arange(rows)).cast(pa.string()), 9, "0")
    names = pa.array([f"variant {n}" for n in range(9973)]).take(np.arange(rows) % 9973)
    table = pa.table({"id": ids, "name": names, "z": z.round(6), "se": se.round(4)})
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def results(path):
    """Return some of the columns that were written."""
    return np.array(csv.read_csv(path, convert_options=csv.ConvertOptions(include_columns=["id", "lower", "lfsr"])))


def peak_of_python(arguments, folder):
    """Return the most bytes that the process held, which counts Arrow's own."""
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, *arguments], cwd=folder)
    return int(peak) * BYTES_IN_RU_MAXRSS


@row("`fastnmm bayes`, a CSV of 10⁷ rows, in under 2 GB", "PyArrow and `empirical_bayes`, in memory", 10**7, 0.7, 1)
@row("`fastnmm bayes`, a CSV of 10³ rows", "PyArrow and `empirical_bayes`, in memory", 10**3, 0.7, 1)
def table_of(rows):
    folder = tempfile.TemporaryDirectory()
    write_table(Path(folder.name, "in.csv"), rows)

    def agree(our_peak, peer_peak):
        print(f"peak memory: ours {our_peak / MB:.0f} MB, the peer's {peer_peak / MB:.0f} MB")
        assert our_peak < MEMORY_LIMIT
        same(results(f"{folder.name}/out.csv"), results(f"{folder.name}/peer.csv"))

    command = ["-m", "fastnmm", "bayes", "in.csv", "out.csv", "--estimate", "z", "--se", "se"]
    return Race(
        lambda: peak_of_python(command, folder.name), lambda: peak_of_python(["-c", WITH_PYARROW], folder.name), agree
    )
