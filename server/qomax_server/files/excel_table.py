"""Read one sheet of an Excel workbook. Cells are converted to the text that CSV would have."""

import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from qomax_server.errors import InvalidArgument
from qomax_server.files.table import (
    MAX_HEADER_ROW_NUMBER,
    Header,
    TableRow,
    casefold_name,
    find_header,
    is_data_row,
)

MAX_WORKBOOK_BYTES = 2**28
MAX_SHEET_CELL_COUNT = 2**24

_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>')
_STRING_REFERENCE_PATTERN = re.compile(rb' t="s"[^<>]*><(?:\w+:)?v>(\d{1,9})<')
_STRING_START_PATTERN = re.compile(rb"<(?:\w+:)?si\b")


class ExcelTable:
    """The sheet `sheet_name`, or by default the only sheet that has `required_columns`."""

    row_noun = "row"
    has_json_text = True
    delimiter: str | None = ","

    def __init__(self, path: Path, required_columns: Sequence[str], sheet_name: str | None) -> None:
        try:
            _validate_size(path)
            with CalamineWorkbook.from_path(path) as workbook:
                self._sheet, self._header = _find_sheet(workbook, required_columns, sheet_name)
        except (zipfile.BadZipFile, CalamineError) as error:
            raise InvalidArgument(
                f"the file is not a readable workbook ({error}); "
                "save it as .xlsx without a password, or rename it to .csv if it is text"
            ) from None

    def __iter__(self) -> Iterator[TableRow]:
        columns = tuple(map(str.strip, self._header.cells))
        header_keys = list(map(casefold_name, columns))
        for number, cells in _read_rows(self._sheet):
            if number > self._header.row_number and is_data_row(cells, header_keys):
                yield number, columns, cells


def _find_sheet(
    workbook: CalamineWorkbook, required_columns: Sequence[str], sheet_name: str | None
) -> tuple[CalamineSheet, Header]:
    names = [item.name for item in workbook.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
    if sheet_name not in (None, *names):
        raise InvalidArgument(f"--sheet: {sheet_name!r} is not one of {names!s:.200}")
    match = None
    first_error = None
    for name in [sheet_name] if sheet_name else names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows = itertools.islice(_read_rows(sheet), MAX_HEADER_ROW_NUMBER)
        headers = (Header(number, ",", cells) for number, cells in rows)
        try:
            header = find_header(headers, required_columns, ExcelTable.row_noun)
        except InvalidArgument as error:
            first_error = first_error or f"sheet {name!r}: {error}"
            continue
        if match:
            raise InvalidArgument(
                f"the sheets {match[0].name!r} and {name!r} both have results; "
                "select one with --sheet"
            )
        match = sheet, header
    if not match:
        raise InvalidArgument(first_error or "the workbook has no sheet")
    return match


def _read_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    if sheet.start is not None:
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            yield number, list(map(_format_cell, cells))


def _format_cell(value: object) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    # Excel stores every number as a float.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _validate_size(path: Path) -> None:
    """Bound calamine's memory: it allocates a dense grid, and copies shared strings to cells."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels"))]
        byte_count = sum(part.file_size for part in parts)
        _validate_byte_count(byte_count)
        string_lengths = {
            index: len(string)
            for part in parts
            if "sharedstrings" in part.filename.lower()
            for index, string in enumerate(_STRING_START_PATTERN.split(archive.read(part))[1:])
        }
        for part in parts:
            xml = archive.read(part)
            _validate_extent(xml)
            for match in _STRING_REFERENCE_PATTERN.finditer(xml):
                byte_count += string_lengths.get(int(match[1]), 0)
        _validate_byte_count(byte_count)


def _validate_byte_count(byte_count: int) -> None:
    if byte_count > MAX_WORKBOOK_BYTES:
        raise InvalidArgument(
            f"the workbook expands to {byte_count / 2**20:,.0f} MiB, above the limit of "
            f"{MAX_WORKBOOK_BYTES / 2**20:g} MiB; save the sheet as CSV"
        )


def _validate_extent(sheet_xml: bytes) -> None:
    column_labels = set()
    row_count = 0
    for match in _CELL_PATTERN.finditer(sheet_xml):
        column_labels.add(match[1])
        row_count = max(row_count, int(match[2]))
    last_label = max(column_labels, key=lambda label: (len(label), label), default=b"")
    column_count = sum((code - 64) * 26**power for power, code in enumerate(last_label[::-1]))
    if row_count * column_count > MAX_SHEET_CELL_COUNT:
        raise InvalidArgument(
            f"a sheet extends to {last_label.decode()}{row_count}, above the limit of "
            f"{MAX_SHEET_CELL_COUNT:,} cells; delete the cells outside its table, or save it as CSV"
        )
