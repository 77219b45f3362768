"""Reads users' tables (JSONL, JSON, CSV, TSV, Parquet) and text, as people really save them."""

import ast
import codecs
import csv
import io
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nibbleflow.errors import NibbleflowError

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_FILE_BYTES = 1 << 30
DELIMITERS = ",;\t|"


class TableRow(NamedTuple):
    """One row of a table."""

    location: str  # for messages: the file, and the line or row
    fields: dict[str, Any]  # names are trimmed and in lower case


def read_text(path: Path) -> str:
    """Read a UTF-8 or UTF-16 text file, with its line ends converted to Unix's."""
    _require_readable(path)
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NibbleflowError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise NibbleflowError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_table(path: Path) -> list[TableRow]:
    """Read every row of a table, in the format that the file's suffix names."""
    _require_readable(path)
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise NibbleflowError(f"{path}: its name must end in one of {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".parquet":
        raw_rows = _parquet_rows(path)
    elif suffix in (".csv", ".tsv"):
        raw_rows = _delimited_rows(path)
    else:
        raw_rows = _json_rows(path)
    rows = []
    for location, raw_row in raw_rows:
        if not isinstance(raw_row, dict):
            raise NibbleflowError(f"{path}, {location}: expected an object with named fields.")
        fields = {str(name).strip().lower(): _without_nan(value) for name, value in raw_row.items()}
        if len(fields) < len(raw_row):
            raise NibbleflowError(f"{path}, {location}: two fields differ only in letter case or spaces.")
        rows.append(TableRow(f"{path}, {location}", fields))
    if not rows:
        raise NibbleflowError(f"{path} has no rows.")
    return rows


def nested_value(cell: Any) -> Any:
    """Read a list or an object that JSON or pandas wrote into a CSV cell. Other values stay as they are."""
    if isinstance(cell, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(cell.strip())
    return cell


def _without_nan(value: Any) -> Any:
    """Read the NaN that pandas writes for a gap as an empty cell."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _require_readable(path: Path) -> None:
    if not path.is_file():
        raise NibbleflowError(f"{path}: no such file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise NibbleflowError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB. Give a sample of it.")


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location.

    The file is read as consecutive values, each a row or a list of rows, so that JSON and JSONL read alike.
    """
    text = read_text(path)
    decoder = json.JSONDecoder()
    position = 0
    line = 1
    while True:
        while position < len(text) and (text[position].isspace() or text[position] == "\ufeff"):
            if text[position] == "\n":
                line += 1
            position += 1
        if position == len(text):
            return
        try:
            value, end = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            error_line = line
            if isinstance(error, json.JSONDecodeError) and text[position] == "[":
                error_line = error.lineno  # a list may span the whole file
            cause = getattr(error, "msg", "nested too deeply")
            raise NibbleflowError(f"{path}, line {error_line}: not valid JSON ({cause}).") from None
        if isinstance(value, list):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", position, end)
        position = end


def _delimited_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row of a CSV or TSV file with its location, detecting the delimiter."""
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    has_sep_line = first_line.lower().startswith("sep=") and len(first_line) == 5  # Excel writes it
    delimiter = first_line[4] if has_sep_line else max(DELIMITERS, key=first_line.count)
    csv.field_size_limit(MAX_FILE_BYTES)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in rows:
            row_line = line
            line = rows.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if has_sep_line:
                has_sep_line = False
            elif not header:
                header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
                if len(set(header)) < len(header):
                    raise NibbleflowError(f"{path}, line {row_line}: two columns have the same name.")
            elif any(map(str.strip, cells[len(header) :])):
                raise NibbleflowError(
                    f"{path}, line {row_line}: {len(cells)} cells under {len(header)} headers. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            elif [cell.strip() for cell in cells] != header:  # repeated where exports were joined
                yield f"line {row_line}", dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise NibbleflowError(f"{path}, line {line}: not valid CSV ({error}).") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location."""
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise NibbleflowError(f"{path}: not a readable Parquet file ({error}).") from None
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
