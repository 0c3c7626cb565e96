import csv
import decimal
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnmm as nm
from fastnmm._cli import tables

ADDED = ["posterior_mean", "posterior_sd", "lower", "upper", "lfsr"]
COLUMNS = "--estimate z --se se --prior normal"
CLEAN = "id,z,se\n0012,1234.5,100\n1e3,-0.25,0.5\nTRUE,3,1.5\nNA,-40.125,20\n"
Z = [1234.5, -0.25, 3, -40.125]
SE = [100, 0.5, 1.5, 20]


def expected(z=Z, se=SE, prior="normal"):
    posterior = nm.empirical_bayes(z, se, prior=prior)
    return np.column_stack([posterior.mean(), posterior.std(), *posterior.interval(), posterior.lfsr()])


def save(text, name="in.csv", encoding="utf-8"):
    content = text.encode(encoding)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def cells(name="out.csv", delimiter=","):
    content = Path(name).read_bytes()
    text = (gzip.decompress(content) if name.endswith(".gz") else content).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def results(rows):
    return np.array([[float(cell.replace(",", ".") or "nan") for cell in row[-5:]] for row in rows[1:]])


def test_a_table_gains_five_columns_and_keeps_its_own(run):
    save(CLEAN)
    figures = run("bayes in.csv out.csv --estimate z --se se")
    assert [row[:3] for row in cells()] == cells("in.csv")
    assert cells()[0][3:] == ADDED
    assert_array_equal(results(cells()), expected(prior="auto"))
    assert (figures["rows"], figures["missing"]) == (4, 0)


def test_one_sigma_and_a_plot(run):
    save("z\n1.5\n\n-4\n0.25\n")
    assert run("bayes in.csv out.csv --estimate z --sigma 2 --prior normal --plot fit.png")["missing"] == 1
    assert_array_equal(results(cells()), expected([1.5, np.nan, -4, 0.25], 2))
    with Image.open("fit.png") as picture:
        assert np.std(picture) > 0


@pytest.mark.parametrize("source", ["in.csv.gz", "in.TSV", "in.tsv.gz", "it's[1]*.parquet"])
@pytest.mark.parametrize("target", ["out.csv", "out.tsv.gz", "o'[1].parquet"])
def test_any_kind_to_any_kind(run, source, target):
    if source.endswith("parquet"):
        pq.write_table(pa.table({"id": ["0012", "1e3", "TRUE", "NA"], "z": Z, "se": SE}), source)
    else:
        save(CLEAN if "csv" in source else CLEAN.replace(",", "\t"), source)
    run(f"bayes {source} {target} {COLUMNS}")

    if target.endswith("parquet"):
        with open(target, "rb") as file:
            frame = pq.read_table(file).to_pandas()
        ids, values = frame["id"].tolist(), frame[ADDED]
    else:
        rows = cells(target, "," if "csv" in target else "\t")
        ids, values = [row[0] for row in rows[1:]], results(rows)
    assert ids == ["0012", "1e3", "TRUE", "NA"]
    assert_array_equal(values, expected())


def test_parquet_keeps_its_types_and_its_pandas_index(run):
    frame = pd.DataFrame(
        {
            "z": np.float32(Z),
            "se": [decimal.Decimal(f"{value:.1f}") for value in SE],
            "count": pd.array([1, None, 2**63 - 1, 4], "Int64"),
            "when": pd.date_range("2024-03-01", periods=4, unit="ns"),
        },
        pd.Index(list("wxyz"), name="gene"),
    )
    Path("part=1").mkdir()
    frame.to_parquet("part=1/in.parquet")
    run(f"bayes part=1/in.parquet out.parquet {COLUMNS}")
    written = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(written.drop(columns=ADDED), frame)
    assert_array_equal(written[ADDED], expected())


SEMICOLONS = CLEAN.replace(",", ";")
AS_PEOPLE_SAVE_IT = {
    "semicolons": (SEMICOLONS, ";"),
    "decimal commas": (SEMICOLONS.replace(".", ","), ";"),
    "thousands points": (SEMICOLONS.replace(".", ",").replace("1234", "1.234"), ";"),
    "thousands spaces": (SEMICOLONS.replace(".", ",").replace("1234", "1\u202f234"), ";"),
    "thousands commas": (CLEAN.replace("1234.5", '"1,234.5"'), ","),
    "tabs named csv": (CLEAN.replace(",", "\t"), "\t"),
    "header case and spaces": (CLEAN.replace("id,z,se", "ID, Z ,SE"), ","),
    "title": ('Trial of z, 2024\n\n"A title,\nin two lines",,\nz\n' + CLEAN, ","),
    "sep line": ("sep=;\n" + SEMICOLONS, ";"),
    "empty lines": ("\n" + CLEAN.replace("\nTRUE", "\n\n  \nTRUE") + "\n\n", ","),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), ","),
    "old mac": (CLEAN.replace("\n", "\r"), ","),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2), ","),
    "no final line end": (CLEAN.rstrip(), ","),
    "spaces": (CLEAN.replace(",", ", "), ","),
    "minus signs": (CLEAN.replace("-", "−"), ","),
    "trailing delimiters": (CLEAN.replace("\n", ",\n").replace("se,", "se"), ","),
    "row names from R": (CLEAN.replace("id,z,se", '"z","se"').replace(",", "\t"), "\t"),
}


@pytest.mark.parametrize(("text", "delimiter"), AS_PEOPLE_SAVE_IT.values(), ids=AS_PEOPLE_SAVE_IT)
def test_a_table_as_people_save_it_gives_the_clean_result(run, text, delimiter):
    save(text)
    run(f"bayes in.csv out.csv {COLUMNS}")
    rows = cells(delimiter=delimiter)
    assert [row[0] for row in rows[1:]] == ["0012", "1e3", "TRUE", "NA"]
    assert_array_equal(results(rows), expected())


def test_the_output_is_saved_as_the_input_was(run):
    save("\ufeffz\r\n1,5\r\n-20,25\r\n")
    run("bayes in.csv out.csv --estimate z --sigma 1 --prior normal")
    written = Path("out.csv").read_bytes()
    assert written.startswith("\ufeffz;posterior_mean;".encode())
    assert written.count(b"\r\n") == written.count(b"\n") == 3
    assert b"." not in written
    assert_array_equal(results(cells(delimiter=";")), expected([1.5, -20.25], 1))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_odd_names_and_cells_pass_through(run, line_end):
    rows = [["", "z", "a", "A", "a", "se"]]
    rows += [["x\r\ny", "1", 'say "hi"', " 007 ", "", "1"], ["x\ny", "5", "#é,\\", "NULL", "2024-1-2", "1"]]
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator=line_end).writerows(rows)
    run(f"bayes in.csv out.csv {COLUMNS}")
    assert [row[:6] for row in cells()] == rows


def test_missing_cells_give_empty_results(run):
    save(CLEAN + "a,,1\nb,NA,1\nc,2,#N/A\n,,\nd,2\n")
    assert run(f"bayes in.csv out.csv {COLUMNS}")["missing"] == 5
    assert_allclose(results(cells()[:5]), expected())
    assert [row[3:] for row in cells()[5:]] == [[""] * 5] * 5


def test_a_row_of_totals_is_no_estimate(run):
    save(CLEAN + "Total,1197.125,122\n")
    assert run(f"bayes in.csv out.csv {COLUMNS}")["total_row"] == 5
    assert_allclose(results(cells()), [*expected(), [np.nan] * 5])
    save(CLEAN + "Total,7,1\n")
    assert run(f"bayes in.csv out.csv {COLUMNS}")["missing"] == 0


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(run, encoding):
    save(CLEAN.replace("TRUE", "José"), encoding=encoding)
    assert "--encoding" in run.fails(f"bayes in.csv out.csv {COLUMNS}")
    run(f"bayes in.csv out.csv {COLUMNS} --encoding {encoding}")
    assert cells()[3][0] == "José"


@pytest.mark.parametrize(("mark", "first"), [(".", 1234), (",", 1.234)])
def test_an_ambiguous_comma_must_be_settled(run, mark, first):
    save("z\tse\n1,234\t1\n7\t1\n", "in.tsv")
    assert "row 1 (line 2), column 'z': '1,234' may have" in run.fails(f"bayes in.tsv out.tsv {COLUMNS}")
    run(f"bayes in.tsv out.tsv {COLUMNS} --decimal {mark}")
    assert_allclose(results(cells("out.tsv", "\t")), expected([first, 7], [1, 1]))


def test_in_place_loses_nothing(run):
    save("A title\n" + CLEAN)
    run(f"bayes in.csv in.csv {COLUMNS}")
    assert cells("in.csv")[0] == ["A title"]
    assert "--prefix" in run.fails(f"bayes in.csv in.csv {COLUMNS}")
    run(f"bayes in.csv in.csv {COLUMNS} --prefix again_")
    assert cells("in.csv")[1][3:] == ADDED + ["again_" + name for name in ADDED]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\nid,z,se\n"a\nb",1,1\n\nc,12 kg,1\n', "row 2 (line 6), column 'z': '12 kg' is not a number"),
        (CLEAN + "x,1,#DIV/0!\n", "row 5 (line 6), column 'se': '#DIV/0!' is not a number"),
        (CLEAN + "x,1_0,1\n", "'1_0' is not a number"),
        (CLEAN + 'x,"1,5",1\n', "'1,5' is not a number"),
        (CLEAN + "x,1e999,1\n", "'1e999' is infinite"),
        (CLEAN + "x,1,-2\n", "column 'se': '-2' is negative"),
        (CLEAN + "x,1,5,1\n", "line 6: the row has 4 cells and the header 3"),
        (CLEAN + '"x,1,1\ny,2,1\n', "line 6: a quote is never closed"),
        (CLEAN + '"x" y,1,1\n', "line 6: a quote"),
        (CLEAN.replace("se", "error"), "no column 'se'; its columns are 'id', 'z', 'error'"),
        ("Title\n" + SEMICOLONS.replace("z;se", "b;s"), "no column 'z'; its columns are 'id', 'b', 's'"),
        (CLEAN.replace("id", "z"), "more than one column named 'z'"),
        ("id,z,se\n", "no row with"),
        ("", "is empty"),
        pytest.param("z,se" + ",x" * 1999 + "\n1,1\n", "the limit is 2,000", id="wide"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(run, text, message):
    save(text)
    save("an earlier result", "out.csv")
    assert message in run.fails(f"bayes in.csv out.csv {COLUMNS}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"absent.csv out.csv {COLUMNS}", "absent.csv"),
        (f"in.csv out.xlsx {COLUMNS}", "must end in .csv"),
        (f"cut.csv.gz out.csv {COLUMNS}", "truncated"),
        (f"text.parquet out.csv {COLUMNS}", "as Parquet"),
        (f"long.parquet out.csv {COLUMNS}", "would be rounded"),
        (f"in.csv out.csv {COLUMNS} --plot fit.gif", ".png"),
        (f"in.csv out.csv {COLUMNS} --plot absent/fit.png", "no folder"),
        (f"in.csv out.csv {COLUMNS} --encoding base64", "not a text encoding"),
        ("in.csv out.csv --estimate z --sigma -1", "--sigma"),
        ("in.csv out.csv --estimate z --se Z", "same column"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(run, line, message):
    save(CLEAN)
    save(CLEAN, "text.parquet")
    Path("cut.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    pq.write_table(pa.table({"z": Z, "se": SE, "id": pa.array([1] * 4, pa.decimal256(50))}), "long.parquet")
    assert message in run.fails(f"bayes {line}")


def test_rows_keep_their_order_across_threads_and_row_groups(run, rng):
    z = rng.standard_normal(300_000) * 2
    pq.write_table(pa.table({"id": np.arange(z.size), "z": z}), "in.parquet", row_group_size=10_000)
    run("bayes in.parquet out.parquet --estimate z --sigma 1 --prior normal --workers 4")
    written = pd.read_parquet("out.parquet")
    assert_array_equal(written["id"], np.arange(z.size))
    assert_array_equal(written["posterior_mean"], nm.posterior_mean(z, 1, prior="normal"))


def test_duckdb_fetches_no_extensions(tmp_path):
    with tables.connect(tmp_path, workers=1) as database:
        query = "SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%known_extensions'"
        assert database.execute(query).fetchall() == [("false",), ("false",)]
