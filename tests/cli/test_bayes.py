import csv
import datetime
import decimal
import gzip
import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastnmm as nm
from fastnmm._cli.tables import parquet
from fastnmm._cli.tables.text import Quoting, Syntax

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
    "a padded title with a number": ("Trials,,\nYear,2024,\n" + CLEAN, ","),
    "lines of prose with numbers": ("Trial 1\nYear 2024\n" + CLEAN, ","),
    "comments": ("# trial,1\n# year,2024\n" + CLEAN, ","),
    "percent signs": ("id,z,se\n0012,1234.5%,100%\n1e3,-0.25 %,0.5%\nTRUE,3%,1.5%\nNA,-40.125%,20%\n", ","),
    "sep line": ("sep=;\n" + SEMICOLONS, ";"),
    "empty lines": ("\n" + CLEAN.replace("\nTRUE", "\n\n  \nTRUE") + "\n\n", ","),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n"), ","),
    "old mac": (CLEAN.replace("\n", "\r"), ","),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2), ","),
    "no final line end": (CLEAN.rstrip(), ","),
    "spaces": (CLEAN.replace(",", ", "), ","),
    "minus signs": (CLEAN.replace("-", "−"), ","),
    "trailing delimiters": (CLEAN.replace("\n", ",\n").replace("se,", "se"), ","),
    "parted by spaces": (CLEAN.replace(",", " "), " "),
    "padded by spaces": ("  " + CLEAN.replace(",", "    ").replace("\n", " \r\n  "), " "),
    "spaces below a title": ("The z and se of four trials\n" + CLEAN.replace(",", " "), " "),
    "a title with the names": ("The z and se of four trials\nz,se\n" + CLEAN, ","),
    "spaces around quotes": (CLEAN.replace("TRUE,3", '  "TRUE"  , "3" '), ","),
    "row names and spaces": (CLEAN.replace("id,z,se", '"z","se"').replace(",", " "), " "),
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


@pytest.mark.parametrize("df", ["4", "n"])
@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_degrees_of_freedom_and_covariates_reach_the_fit(run, rng, source, df):
    frame = pd.DataFrame({"n": rng.integers(3, 9, 400), "age": rng.normal(size=400), "treated": rng.random(400) < 0.5})
    frame["se"] = np.sqrt(rng.chisquare(frame.n) / frame.n)
    frame["z"] = 2 * frame.age + 3 * frame.treated + rng.normal(0, 1.5, 400)
    frame.loc[:2, "se"] = 0
    frame.loc[0, ["z", "age"]] = np.nan
    (frame.to_csv if source == "in.csv" else frame.to_parquet)(source)
    figures = run(f"bayes {source} out.csv {COLUMNS} --df {df} --covariate age treated --covariate se")

    covariates = {name: frame[name].to_numpy(float) for name in ("age", "treated", "se")}
    posterior = nm.empirical_bayes(frame.z, frame.se, df=frame.get(df, 4), covariates=covariates, prior="normal")
    assert_array_equal(results(cells()), posterior.to_frame()[ADDED])
    assert (figures["missing"], figures["zero_se"]) == (1, 2)
    slopes = {slope["per"]: slope["centre"] for slope in figures["trend"]}
    assert_allclose([slopes["age"], slopes["treated"]], [2, 3], atol=0.4)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--df", "row 2 (line 3), column 'n': '-1' is negative"), ("--covariate", "row 3 (line 4), column 'n': '' is no")],
)
def test_a_bad_df_or_covariate_is_refused_with_its_place(run, option, message):
    save("z,se,n\nNA,1,\n1,1,-1\n2,1,\n")
    assert message in run.fails(f"bayes in.csv out.csv {COLUMNS} {option} n")


@pytest.mark.parametrize(
    ("source", "labels", "option"),
    [
        ("in.csv", ["Leeds", "NA", "None"], "--covariate"),
        ("in.csv", ["1", "2", "X"], "--category"),
        ("in.parquet", ["Leeds", "York", "Hull"], "--covariate"),
        ("in.parquet", [10, 20, 30], "--category"),
        ("in.parquet", pd.Categorical([10, 20, 30]), "--covariate"),
        ("in.parquet", pd.Categorical(["1", "2", "3"]), "--covariate"),
    ],
)
def test_a_covariate_of_labels_is_a_category(run, rng, monkeypatch, source, labels, option):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 2**12)
    codes = np.sort(rng.integers(3, size=600))  # so that batches differ in their labels
    truth = np.array([2, 9, 4])[codes]
    frame = pd.DataFrame({"z": rng.normal(truth), "se": 1, "site": pd.Series(labels).array.take(codes)})
    (frame.to_csv if source == "in.csv" else frame.to_parquet)(source)
    figures = run(f"bayes {source} out.csv {COLUMNS} {option} site")
    assert {slope["per"] for slope in figures["trend"]} == {f"site={label}" for label in labels}
    assert_allclose(results(cells())[:, 0], truth, atol=0.6)


def test_the_prior_follows_nothing_unasked(run, rng):
    se = rng.lognormal(0, 0.7, 2000)
    pd.DataFrame({"z": rng.normal(5 + 3 * np.log(se), se), "se": se}).to_csv("in.csv")
    assert run(f"bayes in.csv out.csv {COLUMNS}")["trend"] is None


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
    assert run(f"bayes in.csv in.csv {COLUMNS}")["title_lines"] == 1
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
        ("id,,z,se,n\na,1,0.5,30\nb,2,0.5,40\n", "line 1: the header has 5 cells and no row has more than 4"),
        ("id\tz\t\tse\tn\na\t1\t0.5\t30\n", "its names may stand over the wrong columns"),
        ("last, first,z,se,n\nAnn Lee,1,0.5,30\n", "its names may stand over the wrong columns"),
        ("z,se\n2.5%,1\n", "row 1 (line 2), column 'z': '2.5%' is ambiguous"),
        ("z,se\n2.5,1%\n", "column 'se': '1%' is ambiguous"),
        ("z,se\n0.1,1%\n2.5%,1%\n", "row 2 (line 3), column 'z': '2.5%' is ambiguous"),
        ("z,se\n%,1%\n", "'%' is not a number"),
        (CLEAN + "x,1,-2\n", "column 'se': '-2' is negative"),
        (CLEAN + "x,1,5,1\n", "line 6: the row has 4 cells and the header 3"),
        (CLEAN + '"x,1,1\ny,2,1\n', "line 6: a quote is never closed"),
        (CLEAN + '"x" y,1,1\n', "line 6: a quote"),
        ('id,z,se\n",1,1\n",2,1\n', "line 2: a quote opens a cell that holds whole rows"),
        (CLEAN + "id,z,se,n\nx,1,1,9\ny,2,1,9\n", "line 6: the row has 4 cells and the header 3"),
        (CLEAN + "\nn,id,z,se\n9,x,1,1\n", "line 7: the row has 4 cells and the header 3"),
        ("z,se,note\n1,1\nz,se,note,n\n2,1,a,9\n", "line 3: the row has 4 cells and the header 3"),
        (CLEAN.replace("z,se", "b,s") + CLEAN, "line 6: this header comes after another table, at line 1"),
        ("Title\nid,b\nx,1\n\n" + CLEAN, "line 5: this header comes after another table, at line 2"),
        ("id\tb\nx\t1\n" + CLEAN, "line 3: this header comes after another table"),
        ("x 1 1\ny 2 1\n" + CLEAN.replace(",", " "), "line 3: this header comes after another table"),
        (CLEAN + CLEAN, "row 5 (line 6), column 'z': 'z' is not a number"),
        ("z  se  n \n1  1   5 \n   2   5 \n", "line 3: the row has 2 cells and the header 3; between spaces"),
        ("id z se\na 1 1\nNew York 2 1\n", "line 3: the row has 4 cells and the header 3"),
        ('z\tse\tnote\n1\t1\t"long" form\n2\t1\t"two\nlines"\n', "line 4: the row has 1 cells"),
        ("id,effect z,the se\na,1,1\n", "no column 'z'; its columns are 'id', 'effect z', 'the se'"),
        ("id BETA se\na 1 1\n", "no column 'z'; its columns are 'id', 'BETA', 'se'"),
        pytest.param(CLEAN + "x" * 2**23, "over 2 MB", id="long"),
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
        (f"parts.parquet out.parquet {COLUMNS}", "is a folder"),
        (f"in.csv out.csv.bgz {COLUMNS}", "not .bgz"),
        (f"in.csv out.parquet.gz {COLUMNS}", "must end in .csv"),
        (f"in.csv out.csv {COLUMNS} --df -1", "--df"),
        (f"in.csv out.csv {COLUMNS} --df n", "no column 'n'"),
        (f"in.csv out.csv {COLUMNS} --covariate Z", "same column"),
        (f"in.csv out.csv {COLUMNS} --covariate id", "'TRUE' is not a number; correct it, or name the column with"),
        (f"book.xlsx out.csv {COLUMNS}", "save the table as CSV"),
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
    Path("book.xlsx").write_bytes(b"PK\x03\x04\x14\0\0\0")
    pq.write_to_dataset(pa.table({"z": Z, "se": SE, "site": list("aabb")}), "parts.parquet", partition_cols=["site"])
    assert message in run.fails(f"bayes {line}")


def test_rows_keep_their_order_across_threads_and_row_groups(run, rng):
    z = rng.standard_normal(300_000) * 2
    pq.write_table(pa.table({"id": np.arange(z.size), "z": z}), "in.parquet", row_group_size=10_000)
    run("bayes in.parquet out.parquet --estimate z --sigma 1 --prior normal --workers 4")
    written = pd.read_parquet("out.parquet")
    assert_array_equal(written["id"], np.arange(z.size))
    assert_array_equal(written["posterior_mean"], nm.posterior_mean(z, 1, prior="normal"))


@pytest.mark.parametrize("name", ["in.glm.linear", "in.dat", "in.tsv.bgz", "results"])
def test_text_may_have_any_name(run, name):
    content = CLEAN.replace(",", "\t").encode()
    Path(name).write_bytes(gzip.compress(content[:20]) + gzip.compress(content[20:]) if "gz" in name else content)
    target = name.replace(".bgz", ".gz")
    run(f"bayes {name} {target} {COLUMNS}")
    assert_array_equal(results(cells(target, "\t")), expected())


def test_a_table_of_spaces_stays_one_that_its_readers_can_split(run):
    save('"z" "se" "note"\n"a" 1 1 "say \\"hi\\" now"\n"b" NA 1 ""\n"c" 3 1 "x"\n', "in.txt")
    run(f"bayes in.txt in.txt {COLUMNS}")
    lines = Path("in.txt").read_text().splitlines()
    assert lines[1].startswith('a 1 1 "say \\"hi\\" now" ')
    assert lines[2] == 'b NA 1 "" NA NA NA NA NA'


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (['"', "b", '"', "d"], None),
        (['"long" form', "b", "c", '5"'], None),
        (['"open', "b", "c", 'shut"'], None),
        (['"', "b", "c", "d"], None),
        (['"say \\"hi\\""', '"5\\""', '"a\\b"', '"d"'], ['say "hi"', '5"', "a\\b", "d"]),
        (['"two\nlines\tand a tab"', '"C:\\"', '""""', '5"'], ["two\nlines\tand a tab", "C:\\", '"', '5"']),
    ],
)
@pytest.mark.parametrize("position", [0, 1, 2])
def test_quotes_in_a_tsv_merge_no_rows(run, typed, meant, position):
    rows = [["z", "se"], *([str(z), str(se)] for z, se in zip(Z, SE, strict=True))]
    for row, note in zip(rows, ["note", *typed], strict=True):
        row.insert(position, note)
    save("".join("\t".join(row) + "\n" for row in rows), "in.tsv")
    run(f"bayes in.tsv out.csv {COLUMNS}")
    assert [row[position] for row in cells()[1:]] == (meant or typed)
    assert_array_equal(results(cells()), expected())
    if not meant:
        run(f"bayes in.tsv in.tsv {COLUMNS}")
        assert [line.split("\t")[:3] for line in Path("in.tsv").read_text().splitlines()] == rows


@pytest.mark.parametrize("block", [50, 2**22])
@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_any_cells_pass_through_blocks_of_any_size(run, rng, monkeypatch, delimiter, block):
    monkeypatch.setattr("fastnmm._cli.tables.text.BLOCK_CHARACTERS", block)
    monkeypatch.setattr("fastnmm._cli.tables.text.BLOCK_CHARACTERS_A_COLUMN", 1)
    pieces = [*'ab ,;\t"\\é\n\uffff', "\r\n", ', "']
    notes = ["".join(rng.choice(pieces, rng.poisson(1.5))) for _ in range(1000)]
    notes = [note for note in notes if note.count(delimiter) < 2][:500]  # with more, its lines could be rows
    rows = [['size, "net"', "z", "note"], *([notes[n], str(n), notes[-n]] for n in range(500))]
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
    run("bayes in.csv out.csv --estimate z --sigma 1 --prior normal")
    assert [row[:3] for row in cells(delimiter=delimiter)] == rows

    with open("in.csv", "a", encoding="utf-8") as file:
        file.write(delimiter.join("xyz"))
    line = len(Path("in.csv").read_bytes().splitlines())
    assert f"row 501 (line {line})" in run.fails("bayes in.csv out.csv --estimate z --sigma 1")


@pytest.mark.parametrize("quoting", Quoting)
@pytest.mark.parametrize("delimiter", [",", " "])
def test_pyarrow_splits_tidy_rows_as_python_does(rng, delimiter, quoting):
    syntax = Syntax(delimiter, quoting)
    pieces = ["a", "b", '"c"', '"', "\\", " ", delimiter, delimiter, "\n", "\r"]
    tidy = 0
    for _ in range(1500):
        text = "".join(rng.choice(pieces, rng.integers(1, 9))) + "\n"
        if columns := syntax.tidy_columns(text, 2):
            tidy += 1
            rows = [[cell.as_py() or "" for cell in row] for row in zip(*columns, strict=True)]
            by_python = list(syntax.reader(syntax.lines(text)))
            assert rows == [cells[:2] for cells in by_python], text
            assert not any(cell for cells in by_python for cell in cells[2:]), text
    assert tidy > 20


FRAMES = {
    "types": {
        "wait": pd.to_timedelta([1, 2, None, 4], "s"),
        "grade": pd.Categorical(list("bcba"), list("dcba"), ordered=True),
        "when": pd.date_range("2024-03-01", periods=4, tz="Asia/Tokyo"),
        "month": pd.period_range("2024-03", periods=4, freq="M"),
        "long": [decimal.Decimal(10**45 + 1)] * 4,
        "Z": [[1], [], None, [2, 3]],
    },
    "numbered": pd.Index([0, 1]),
    "doses": pd.Index([0.5, 1.5]),
    "levels": pd.MultiIndex.from_tuples([("lift", "mean"), ("lift", "sem")], names=["metric", None]),
    "levels with years": pd.MultiIndex.from_tuples([("z", 2023), ("se", 2024)]),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_pandas_reads_back_the_same_columns(run, monkeypatch, kind):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 1)
    frame = pd.DataFrame({"z": Z, "se": SE}, pd.Index(list("wxyz"), name="gene"))
    frame = frame.assign(**FRAMES[kind]) if kind == "types" else frame.set_axis(FRAMES[kind], axis=1)
    frame.to_parquet("in.parquet")
    schema = pq.read_schema("in.parquet")
    z, se = (name.replace(" ", "_") for name in schema.names[:2])
    line = f"bayes in.parquet in.parquet --estimate {z} --se {se} --prior normal"
    run(line)
    assert "--prefix" in run.fails(line)
    run(f"{line} --prefix again_")

    written = pd.read_parquet("in.parquet")
    pd.testing.assert_frame_equal(written.iloc[:, :-10], frame, check_column_type=False)
    assert list(written.columns[:-10]) == list(frame.columns)
    assert_array_equal(written[ADDED], expected())
    assert list(pq.read_schema("in.parquet"))[:-10] == list(schema)


FAR_YEARS = pa.array(
    [datetime.datetime(1, 1, 1, 5), None, datetime.datetime(9999, 12, 31), datetime.datetime(2024, 3, 1)]
)


@pytest.mark.parametrize("times", [FAR_YEARS, pa.array([1, -1, None, 2**60], pa.timestamp("ns"))], ids=["us", "ns"])
def test_spark_reads_back_the_same_times_and_sees_the_new_columns(run, times):
    table = pa.table({"z": Z, "se": SE, "when": times, "all": pa.ListArray.from_arrays([0, 4, 4, 4, 4], times)})
    with pq.ParquetWriter("in.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False) as file:
        file.write_table(table)
        listed = {"type": "struct", "fields": [{"name": name} for name in table.column_names]}
        file.add_key_value_metadata({parquet.SPARK: json.dumps(listed), "origin": "trial"})
    run(f"bayes in.parquet in.parquet {COLUMNS}")

    with pq.ParquetFile("in.parquet", coerce_int96_timestamp_unit=times.type.unit) as file:
        assert [leaf.physical_type for leaf in file.schema][2:4] == ["INT96", "INT96"]
        assert file.read(table.column_names).equals(table)
        metadata = file.metadata.metadata
    assert [field["name"] for field in json.loads(metadata[parquet.SPARK])["fields"]] == table.column_names + ADDED
    assert metadata[b"origin"] == b"trial"


def test_times_that_no_unit_holds_are_refused(run):
    table = pa.table({"z": Z, "se": SE, "far": FAR_YEARS, "fine": pa.array([1] * 4, pa.timestamp("ns"))})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    assert "both nanoseconds and years" in run.fails(f"bayes in.parquet in.parquet {COLUMNS}")


def test_a_type_that_pyarrow_would_drop_is_refused(run):
    pq.write_table(pa.table({"z": Z, "se": SE, "note": list("abcd")}), "in.parquet", store_schema=False)
    # PyArrow writes no ENUM, so turn the marks of a string into that type's, in the footer's Thrift.
    as_string, as_enum = b"note\x25\x00\x4c\x1c", b"note\x25\x08\x4c\x4c"
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes().replace(as_string, as_enum))
    assert "Parquet's Enum type" in run.fails(f"bayes in.parquet in.parquet {COLUMNS}")
    run(f"bayes in.parquet out.csv {COLUMNS}")
    assert cells()[1][2] == "a"


def test_parquet_of_any_type_becomes_text(run):
    columns = {
        "z": pa.array(map(str, Z)).dictionary_encode(),
        "se": SE,
        "tags": [["é", "b"], None, [], []],
        "raw": [b"\xff", None, b"", b"a"],
        "key": pa.array([bytes(16)] * 4, pa.uuid()),
        "day": [datetime.date(2024, 3, 1)] * 4,
        "nothing": [None] * 4,
    }
    pq.write_table(pa.table(columns), "in.parquet")
    run(f"bayes in.parquet out.csv {COLUMNS}")
    assert cells()[1][2:7] == ['["é", "b"]', "\\xff", "00000000-0000-0000-0000-000000000000", "2024-03-01", ""]
    assert_array_equal(results(cells()), expected())


def test_text_gets_names_that_parquet_can_hold(run):
    save(",z,se,a,A\nx,1,1,,007\n")
    run(f"bayes in.csv out.parquet {COLUMNS}")
    [row] = pq.read_table("out.parquet").drop_columns(ADDED).to_pylist()
    assert row == {"column0": "x", "z": "1", "se": "1", "a": None, "A_4": "007"}


@pytest.mark.parametrize("text", ["id,z,se,note\na,1,2\nb,5,2\n", "id,z,se,note\n7,1,2\n8,5,2,late\n"])
def test_short_rows_are_read_where_the_names_cannot_have_moved(run, monkeypatch, text):
    monkeypatch.setattr("fastnmm._cli.tables.text.BLOCK_CHARACTERS", 1)
    monkeypatch.setattr("fastnmm._cli.tables.text.BLOCK_CHARACTERS_A_COLUMN", 0)
    save(text)
    run(f"bayes in.csv out.csv {COLUMNS}")
    assert_array_equal(results(cells()), expected([1, 5], [2, 2]))


def test_a_percent_sign_needs_its_like_on_the_errors(run):
    save("z,se,n\n2.5%,1%,3%\n")
    assert "is ambiguous" in run.fails("bayes in.csv out.csv --estimate z --sigma 1")
    assert "column 'n'" in run.fails(f"bayes in.csv out.csv {COLUMNS} --df n")


def test_a_cell_keeps_a_zero_width_space_at_its_start(run):
    save(CLEAN.replace("0012", "\ufeff0012"))
    run(f"bayes in.csv out.csv {COLUMNS}")
    assert cells()[1][0] == "\ufeff0012"


@pytest.mark.parametrize(
    ("index", "name"),
    [
        (pd.RangeIndex(101, 105, name="test_id"), "test_id"),
        (pd.RangeIndex(4, name="test_id"), "test_id"),
        (pd.RangeIndex(9, 1, -2), "__index_level_0__"),
        (pd.RangeIndex(1, 5, name="se"), "__index_level_0__"),
        (pd.RangeIndex(4), None),
    ],
)
def test_an_index_that_is_a_range_is_kept(run, index, name):
    frame = pd.DataFrame({"z": Z, "se": SE}, index)
    frame.to_parquet("in.parquet", row_group_size=3)
    run(f"bayes in.parquet out.csv {COLUMNS}")
    labels = [[name, *map(str, index)]] if name else []
    assert [list(column) for column in zip(*cells(), strict=True)][2:-5] == labels
    run(f"bayes in.parquet out.parquet {COLUMNS}")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").drop(columns=ADDED), frame, check_index_type=True)


MONTHS = pa.array(pd.Series(pd.period_range("2024-01", periods=4, freq="M")))


def save_beside_estimates(column, **options):
    pq.write_table(pa.table({"z": Z, "se": SE, "extra": column}), "in.parquet", **options)


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([1500] * 4, pa.duration("ms")), "1500 ms"),
        (pa.array([[np.nan, -np.inf, 1.5, None]] * 4), '["NaN", "-Infinity", 1.5, null]'),
        (pa.array([{"wait": datetime.timedelta(seconds=90)}] * 4), '{"wait": "0:01:30"}'),
        (pa.array([0, None, 0, 0], pa.timestamp("ms", "Asia/Tokyo")), "1970-01-01 09:00:00.000+0900"),
        (FAR_YEARS.cast(pa.timestamp("us", "Asia/Tokyo")), "0001-01-01 05:00:00.000000Z"),
        (FAR_YEARS, "0001-01-01 05:00:00.000000"),
    ],
)
def test_text_means_what_parquet_did(run, column, text):
    save_beside_estimates(column)
    run(f"bayes in.parquet out.csv {COLUMNS}")
    assert cells()[1][2] == text


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (MONTHS, "pandas' periods"),
        (pa.StructArray.from_arrays([MONTHS], ["month"]), "pandas' periods"),
        (pa.array([0, 0, 0, 2**31 - 1], pa.date32()), "infinite"),
        (pa.array([0, 0, 0, 2**63 - 1], pa.timestamp("us")), "infinite"),
        (pa.array([0, 0, 0, 1 - 2**63], pa.timestamp("us", "UTC")), "infinite"),
        (pa.array([[2**31 - 1]] * 4, pa.list_(pa.date32())), "infinite"),
        (pa.array([86_400_000] * 4, pa.time32("ms")), "out of range"),
    ],
)
def test_what_text_cannot_hold_is_refused_and_parquet_keeps_it(run, column, message):
    save_beside_estimates(column)
    error = run.fails(f"bayes in.parquet out.csv {COLUMNS}")
    assert "column 'extra'" in error
    assert message in error
    run(f"bayes in.parquet out.parquet {COLUMNS}")
    assert pq.read_table("out.parquet")["extra"].equals(pq.read_table("in.parquet")["extra"])


def test_a_page_with_a_wrong_checksum_is_refused(run):
    save_beside_estimates(list("abcd"), compression="none", write_page_checksum=True, write_statistics=False)
    content = Path("in.parquet").read_bytes()
    Path("in.parquet").write_bytes(content.replace(np.float64(Z[0]).tobytes(), np.float64(7).tobytes()))
    assert "checksum" in run.fails(f"bayes in.parquet out.csv {COLUMNS}")


@pytest.mark.parametrize("value", ["x" * 1500, [0.0] * 200, {"note": "x" * 1500}], ids=["string", "list", "record"])
def test_values_that_repeat_do_not_swell_a_batch(tmp_path, monkeypatch, value):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 2**18)
    pq.write_table(pa.table({"note": [None] * 3000 + [value] * 3000}), tmp_path / "in.parquet")
    sizes = [batch.nbytes for batch in parquet.ParquetTable(tmp_path / "in.parquet").batches(None)]
    assert sum(sizes) > 4e6
    assert max(sizes) < 1.1 * 2**18


def test_parquet_keeps_its_compression_and_the_forms_of_its_types(run):
    columns = {"z": Z, "se": SE, "at": [datetime.time(9)] * 4, "cost": [decimal.Decimal("1.5")] * 4, "tags": [[1]] * 4}
    codecs = {"z": "zstd", "se": "none", "at": "gzip", "cost": "lz4", "tags.list.element": "brotli"}
    options = {"compression": codecs, "write_time_adjusted_to_utc": True, "store_decimal_as_integer": True}
    pq.write_table(pa.table(columns), "in.parquet", **options)

    def forms():
        with pq.ParquetFile("in.parquet") as file:
            group = file.metadata.row_group(0)
            leaves = enumerate(file.schema)
            return [(leaf.physical_type, str(leaf.logical_type), group.column(n).compression) for n, leaf in leaves]

    before = forms()
    run(f"bayes in.parquet in.parquet {COLUMNS}")
    assert forms() == before + [before[0]] * 5


@pytest.mark.parametrize("name", ["run-12:30.parquet", "in.pq", "in.parquet.gzip", "000000_0"])
def test_parquet_may_have_any_name(run, name):
    save_beside_estimates(list("abcd"))
    Path("in.parquet").rename(name)
    run(f"bayes {name} out.csv {COLUMNS}")
    assert_array_equal(results(cells()), expected())
    run(f"bayes {name} {name} {COLUMNS}")
    assert_array_equal(pd.read_parquet(io.BytesIO(Path(name).read_bytes()))[ADDED], expected())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_folder_may_have_a_name_that_is_not_utf8(run):
    folder = os.fsdecode(b"caf\xe9")
    Path(folder).mkdir()
    save(CLEAN, f"{folder}/in.csv")
    run(f"bayes {folder}/in.csv {folder}/out.parquet {COLUMNS}")
    run(f"bayes {folder}/out.parquet {folder}/out.csv {COLUMNS} --prefix again_")
    assert_array_equal(results(cells(f"{folder}/out.csv")), expected())


class Shapes(pa.ExtensionType):
    """PyArrow writes a column of this type as Parquet's Geometry or Geography."""

    def __init__(self, metadata):
        self.metadata = metadata
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return self.metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, metadata):
        return cls(metadata)


@pytest.mark.parametrize("target", ["out.csv", "out.parquet"])
@pytest.mark.parametrize(
    ("metadata", "kind"), [(b'{"edges": "spherical"}', "Geography"), (b'{"crs": {"name": "WGS (G730)"}}', "Geometry")]
)
def test_shapes_are_refused_by_name(run, metadata, kind, target):
    point = b"\1\1\0\0\0" + bytes(16)
    save_beside_estimates(pa.ExtensionArray.from_storage(Shapes(metadata), pa.array([point] * 4)))
    assert kind in run.fails(f"bayes in.parquet {target} {COLUMNS}")


@pytest.mark.parametrize("plain_footer", [False, True])
def test_an_encrypted_file_is_refused_as_one(run, plain_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    scheme = encryption.EncryptionConfiguration("key", column_keys={"key": ["extra"]}, plaintext_footer=plain_footer)
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), scheme)
    save_beside_estimates(SE, encryption_properties=properties)
    assert "is encrypted" in run.fails(f"bayes in.parquet out.parquet {COLUMNS}")
