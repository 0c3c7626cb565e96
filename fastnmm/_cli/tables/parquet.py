"""Parquet files. PyArrow keeps the schema; what pandas and Spark store about the columns must take in the new ones."""

import ast
import contextlib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastnmm._cli.errors import Unsupported, check_size, decoding
from fastnmm._cli.tables.table import MOST_COLUMNS, Table, as_text, may_hold
from fastnmm._types import Estimate

PARQUET_ENDINGS = ".parquet", ".parq", ".pq"
SIGNATURES = b"PAR1", b"PARE"  # at both ends of a file; the second if it is encrypted
BATCH_BYTES = 2**25  # roughly, in memory
CELL_BYTES = 16  # in memory, beside what a cell takes in the file
PROBE_ROWS = 2**10  # are read at once, to learn how large rows are in memory
READ_BYTES = 2**16  # at once, of each column
WRITTEN_CODECS = {"UNCOMPRESSED": "NONE", "UNKNOWN": "LZ4"}  # PyArrow has no name for Hadoop's old form of LZ4
NUMERAL = r"-?\d+(\.\d+)?(e[+-]\d+)?"  # as Python prints a number
PANDAS = b"pandas"
SPARK = b"org.apache.spark.sql.parquet.row.metadata"
OUTDATED = (b"ARROW:schema", b"parquet.avro.schema", b"avro.schema")  # lists of the columns that readers can do without
# What types hold whose stored numbers or bytes mean nothing by themselves, by Parquet's or Arrow's name for them.
NOT_FOR_TEXT = {
    "Interval": "intervals of months, days and milliseconds",
    "Geometry": "Geometry values",
    "Geography": "Geography values",
    "geoarrow.wkb": "Geometry values",
    "arrow.parquet.variant": "Variant values",
    "pandas.period": "pandas' periods",
}


def is_parquet(path: Path) -> bool:
    """Return whether a file is Parquet, by its name or its signatures. Hive gives its files no ending at all."""
    if path.suffix.lower() in PARQUET_ENDINGS:
        return True
    with path.open("rb") as file:
        if file.read(4) not in SIGNATURES:
            return False
        file.seek(-4, io.SEEK_END)
        return file.read() in SIGNATURES


class ParquetTable(Table):
    """The table in a Parquet file. An index that pandas stored as a range becomes its last column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.int96_unit = self._int96_unit()
        with self._opened(self.int96_unit) as self.file:  # which keeps its metadata once it is closed
            self.stored = self.file.schema_arrow
            check_size(path, len(self.stored), "columns", "leave some out", MOST_COLUMNS)
            # This refuses an encrypted column, on whose metadata PyArrow would later abort.
            next(self.file.iter_batches(1), None)
            self.batch_rows = [self._batch_rows(group) for group in range(self.file.num_row_groups)]
            metadata = {key: value for key, value in (self.file.metadata.metadata or {}).items() if key not in OUTDATED}
            self.ranges = self._range_indexes(json.loads(metadata.get(PANDAS, "{}")))
        self.schema = pa.schema([*self.stored, *((name, pa.int64()) for name in self.ranges)], metadata)

        types = [(field.name, kind) for field in self.stored for kind in _extension_names(field)]
        types += [(leaf.path, _logical_type(leaf)) for leaf in self.file.schema]
        special = [(leaf, NOT_FOR_TEXT[kind]) for leaf, kind in types if kind in NOT_FOR_TEXT]
        self.not_for_text = {name: contents for leaf, contents in special for name in _columns_with(self.file, [leaf])}

    @contextlib.contextmanager
    def _opened(self, int96_unit: str) -> Iterator[pq.ParquetFile]:
        """Yield the file, and name it in any error. PyArrow gets the name as bytes, which it never takes for a URL."""
        path = self.path
        reading = {"buffer_size": READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with decoding(path, "Parquet"), pa.OSFile(os.fsencode(path)) as source:
            try:
                yield pq.ParquetFile(source, coerce_int96_timestamp_unit=int96_unit, **reading)
            except pa.ArrowNotImplementedError as error:
                raise Unsupported(f"{path} uses a part of Parquet that PyArrow does not read ({error})") from error
            except OSError as error:
                if "decrypt" not in str(error).lower():
                    raise
                raise Unsupported(f"{path} is encrypted: decrypt it with the program that has its key") from None

    def _int96_unit(self) -> str:
        """Return a unit that loses none of Spark's INT96 times. In nanoseconds, those outside 1677 to 2262 wrap."""
        has_nanoseconds = has_far_years = False
        with self._opened("us") as coarse_file, self._opened("ns") as fine_file:
            names = _columns_with(fine_file, [leaf.path for leaf in fine_file.schema if leaf.physical_type == "INT96"])
            batches = [file.iter_batches(columns=names) for file in (coarse_file, fine_file) if names]
            for coarse, fine in zip(*batches, strict=True):
                has_nanoseconds |= not coarse.cast(fine.schema, safe=False).equals(fine)
                try:
                    coarse.cast(fine.schema)
                except pa.ArrowInvalid:
                    has_far_years = True
            if has_nanoseconds and has_far_years:
                problem = "INT96 times with both nanoseconds and years outside 1677 to 2262"
                raise Unsupported(f"{self.path} has {problem}: round them")
        return "ns" if has_nanoseconds else "us"

    def _batch_rows(self, group: int) -> int:
        """Return how many rows of a group make a batch. Strings and lists that repeat are far smaller in the file."""
        sizes = self.file.metadata.row_group(group)
        row_bytes = sizes.total_byte_size // max(sizes.num_rows, 1) + CELL_BYTES * sizes.num_columns
        fixed_width = pa.types.is_primitive, pa.types.is_dictionary
        others = [field.name for field in self.stored if not any(test(field.type) for test in fixed_width)]
        probes = others and self.file.iter_batches(min(BATCH_BYTES // row_bytes + 1, PROBE_ROWS), [group], others)
        row_bytes += max((probe.get_total_buffer_size() // len(probe) for probe in probes), default=0)
        return int(BATCH_BYTES // row_bytes + 1)

    def _range_indexes(self, pandas_metadata: dict[str, Any]) -> dict[str, range]:
        """Return any index that is only in pandas' metadata, by name, unless it merely counts the rows."""
        for index in pandas_metadata.get("index_columns", ()):
            if isinstance(index, dict):
                labels = range(index["start"], index["stop"], index["step"])
                name = "" if index["name"] is None else str(index["name"])
                if len(labels) == self.file.metadata.num_rows and (name or labels != range(len(labels))):
                    return {name if name and name not in self.stored.names else "__index_level_0__": labels}
        return {}

    def batches(self, column: int | None) -> Iterator[pa.RecordBatch]:
        wanted = None if column is None else [self.schema.names[column]]
        only_these = wanted and [name for name in self.stored.names if name in wanted]
        start = 0
        with self._opened(self.int96_unit) as file:
            # PyArrow cannot make a batch of nested categories from two row groups.
            for group, rows in enumerate(self.batch_rows):
                for batch in file.iter_batches(rows, [group], only_these):
                    for name, index in self.ranges.items():
                        part = index[start : start + len(batch)]
                        batch = batch.append_column(name, pa.array(np.arange(part.start, part.stop, part.step)))
                    start += len(batch)
                    yield batch.select(wanted) if wanted else batch

    def exact_text(self, name: str, cells: pa.Array) -> pa.Array:
        forms = [] if name in self.not_for_text else [cells]
        if forms and getattr(cells.type, "tz", None):  # PyArrow drops the seconds of a zone's offset before about 1900
            forms.append(cells.cast(pa.timestamp(cells.type.unit, "UTC")))
        for form in forms:
            with contextlib.suppress(OverflowError, ValueError):
                if _reads_back(text := as_text(form), form):
                    return text
        contents = self.not_for_text.get(name, "a date or time that is infinite or out of range")
        raise Unsupported(f"{self.path}, column {name!r}: {contents} cannot be written as text; convert it to strings")

    def options_that_keep(self, added_names: list[str]) -> dict[str, Any]:
        """Return the writer's options that keep the types and compression, or refuse a type that would be lost."""
        file = self.file
        decimals = {leaf.physical_type for leaf in file.schema if _logical_type(leaf) == "Decimal"}
        options: dict[str, Any] = {
            "use_deprecated_int96_timestamps": any(leaf.physical_type == "INT96" for leaf in file.schema),
            "store_decimal_as_integer": bool(decimals & {"INT32", "INT64"}),
            "write_time_adjusted_to_utc": "Time in UTC" in _logical_types(file),
        }
        empty = io.BytesIO()
        pq.ParquetWriter(empty, self.stored, **options).close()
        trial = pq.ParquetFile(empty)
        if lost := min(_logical_types(file) - _logical_types(trial), default=""):
            beside = {"Timestamp": " beside INT96 times", "Time": " beside times in UTC"}.get(lost.split()[0], "")
            problem = f"Parquet's {lost} type, which PyArrow cannot write back{beside}"
            raise Unsupported(f"{self.path} has {problem}: convert it first")

        group = max(map(file.metadata.row_group, range(file.num_row_groups)), key=lambda group: group.num_rows)
        codecs = {leaf.path: group.column(number).compression for number, leaf in enumerate(trial.schema)}
        codecs |= dict.fromkeys(added_names, group.column(0).compression)
        return options | {"compression": {leaf: WRITTEN_CODECS.get(codec, codec) for leaf, codec in codecs.items()}}


def _reads_back(text: pa.Array, cells: pa.Array) -> bool:
    """Return whether dates were printed rightly. PyArrow prints one that is out of range as another, or in <...>."""
    if pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type):
        return bool(text.cast(cells.type).equals(cells))
    return not (pa.types.is_time(cells.type) and may_hold(text, "<"))


def _extension_names(field: pa.Field) -> Iterator[str]:
    """Yield the extension types in a field, at any depth. PyArrow leaves one that it does not know in the metadata."""
    yield getattr(field.type, "extension_name", (field.metadata or {}).get(b"ARROW:extension:name", b"").decode())
    stored = getattr(field.type, "storage_type", field.type)
    for number in range(stored.num_fields):
        yield from _extension_names(stored.field(number))


def _columns_with(file: pq.ParquetFile, leaf_paths: Sequence[str]) -> list[str]:
    """Return the names of the columns that have any of these leaves, at any depth."""
    return [name for name in file.schema_arrow.names if any(f"{leaf}.".startswith(f"{name}.") for leaf in leaf_paths)]


def write_parquet(table: Table, added: Mapping[str, Estimate], path: Path) -> None:
    """Write the table with the added columns after its own."""
    metadata = dict(table.schema.metadata or {})
    names = list(added)
    if PANDAS in metadata:
        metadata[PANDAS], names = _for_pandas(json.loads(metadata[PANDAS]), names)
    if SPARK in metadata:  # Spark shows only the columns that are in its own list
        listed = json.loads(metadata[SPARK])
        listed["fields"] += [{"name": name, "type": "double", "nullable": True, "metadata": {}} for name in names]
        metadata[SPARK] = json.dumps(listed).encode()
    if isinstance(table, ParquetTable):  # a range of labels stays in the metadata
        fields, options = list(table.stored), table.options_that_keep(names)
    else:
        fields, options = [(name, pa.string()) for name in _distinct(table.schema.names)], {}

    schema = pa.schema(fields + [(name, pa.float64()) for name in names], metadata)
    sink = pa.OSFile(os.fsencode(path), "wb")
    with sink, pq.ParquetWriter(sink, schema, write_page_checksum=True, **options) as writer:
        for columns in table.batches_with(added):
            writer.write_batch(pa.record_batch(columns[: len(fields)] + columns[-len(added) :], schema))


def _logical_types(file: pq.ParquetFile) -> set[str]:
    """Return the types that a file's columns are marked with. PyArrow shows those of groups only in print."""
    of_groups = re.findall(r" \((\w+)(?:\(\d+\))?\) \{$", str(file.schema), re.MULTILINE)
    return {*of_groups, *map(_logical_type, file.schema)} - {"None", "Int"}  # plain integers need no mark


def _logical_type(leaf: pq.ColumnSchema) -> str:
    """Return the name of a leaf's type as it is printed, since some releases of PyArrow have no other for Geometry."""
    name, _, parameters = str(leaf.logical_type).partition("(")
    return f"{name} in UTC" if "isAdjustedToUTC=true" in parameters else name


def _distinct(names: Sequence[str]) -> list[str]:
    """Return names that are not empty, and differ in more than case, as most readers of Parquet need."""
    taken: dict[str, str] = {}
    for number, given in enumerate(names):
        name = given or f"column{number}"
        while name.casefold() in taken:
            name += f"_{number}"
        taken[name.casefold()] = name
    return list(taken.values())


def _for_pandas(metadata: dict[str, Any], names: list[str]) -> tuple[bytes, list[str]]:
    """Return pandas' metadata with room for the new columns, and the names under which to store them.

    pandas stores each column's label as text, and casts each level of labels to one type. A level of numbers cannot
    hold the new names, so it becomes one of objects, and the metadata spells its numbers as numbers.
    """
    levels = metadata.get("column_indexes", [])
    is_numeric = [bool(re.fullmatch(r"(u?int|float)\d+", level["numpy_type"], re.IGNORECASE)) for level in levels]
    for level in levels:
        if level["pandas_type"] != "unicode":
            level.update(pandas_type="mixed", numpy_type="object", metadata=None)

    for column in metadata["columns"] if any(is_numeric) else ():
        if column["field_name"] not in metadata["index_columns"]:
            parts = ast.literal_eval(column["name"]) if len(levels) > 1 else [column["name"]]
            label = tuple(
                ast.literal_eval(str(part)) if flag and re.fullmatch(NUMERAL, str(part)) else part
                for part, flag in zip(parts, is_numeric, strict=True)
            )
            column["name"] = repr(label) if len(levels) > 1 else label[0]

    if len(levels) > 1:
        names = [repr((name, *[""] * (len(levels) - 1))) for name in names]
    return json.dumps(metadata).encode(), names
