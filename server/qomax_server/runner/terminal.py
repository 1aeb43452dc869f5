"""Render a command's output as a terminal of unlimited width displays it, in bounded memory."""

import codecs
import re
from array import array
from collections.abc import Callable

OVERWRITE_MARKER = "¦"
"""Separates a number from the remaining digits of a longer number that it overwrote."""

_INVALID_BYTE = "\N{REPLACEMENT CHARACTER}"
_MAX_LINE_LENGTH = 2**20
_LINE_LENGTH_SLACK = 2**16
"""A line may exceed its limit by this much, so that it is not truncated on every write."""
_MAX_ROW_COUNT = 100
_MAX_PADDING_COLUMN = 1000
_MAX_SEQUENCE_LENGTH = 2**16

_COLOUR_PATTERN = re.compile(r"\x1b\[[\d;:]*m")
_LINE_BREAK_PATTERN = re.compile("\r\n|[\v\f\x1c-\x1e]")
_CONTROL_PATTERN = re.compile(
    r"[\r\b]|\x1b(?:\[(?P<parameters>[0-?]*[ -/]*)(?P<command>[@-~])"
    r"|\][^\x07\x1b\r\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
)
_INCOMPLETE_SEQUENCE_PATTERN = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\r\n]*\x1b?|[ -/]*)\Z"
)
_PARAMETER_PATTERN = re.compile(r"\d{0,9}", re.ASCII)
_NUMBER_BOUNDARY_PATTERN = re.compile(r"[\d.](?:[.,]|[ed]?[+-]?)\d", re.I)
_CSI_COMMAND_BY_CONTROL = frozendict(
    {"\r": "G", "\b": "D", "\x1b7": "s", "\x1b8": "u", "\x1bM": "A", "\x1bE": "E", "\x1bc": "H"}
)


class TerminalRenderer:
    """Applies carriage returns, backspaces, cursor movement and erasure to a UTF-8 stream.

    `on_lines` gets the final text of the lines in order, once the cursor cannot return to them.
    """

    def __init__(self, on_lines: Callable[[list[str]], object]) -> None:
        self._on_lines = on_lines
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._incomplete_sequence = ""
        self._rows_above: list[str] = []
        self._rows_below: list[str] = []
        """The rows below the cursor, the nearest one last."""
        self._cells = array("w")
        """The characters of the cursor's row."""
        self._row = 0
        self._column = 0
        self._saved_position: tuple[int, int] | None = None
        self._marker_column = 0
        """The column at which `_cells` needs an `OVERWRITE_MARKER`, or 0."""

    def write(self, chunk: bytes) -> None:
        text = self._incomplete_sequence + self._decoder.decode(chunk)
        match = _INCOMPLETE_SEQUENCE_PATTERN.search(text, len(text) - _MAX_SEQUENCE_LENGTH)
        self._incomplete_sequence = match[0] if match else ""
        self._render_text(text.removesuffix(self._incomplete_sequence))
        self._flush_rows()

    def close(self) -> None:
        """Pass the remaining lines to `on_lines`."""
        self._render_text(self._incomplete_sequence + self._decoder.decode(b"", final=True))
        self._on_lines([*self._rows_above, self._format_row(), *reversed(self._rows_below)])

    def _render_text(self, text: str) -> None:
        text = _COLOUR_PATTERN.sub("", text).replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
        text = _LINE_BREAK_PATTERN.sub("\n", text)
        start = 0
        for match in _CONTROL_PATTERN.finditer(text):
            self._write_lines(text[start : match.start()])
            start = match.end()
            command = match["command"] or _CSI_COMMAND_BY_CONTROL.get(match[0], "")
            parameter = (match["parameters"] or "").partition(";")[0]
            if _PARAMETER_PATTERN.fullmatch(parameter):
                self._apply_csi_command(command, int(parameter or 0))
        self._write_lines(text[start:])

    def _write_lines(self, text: str) -> None:
        first_line, *lines = text.split("\n")
        self._write_cells(first_line)
        for index, line in enumerate(lines):
            self._move_down()
            self._column = 0
            if not self._cells and not self._rows_below:
                # Fast path: the remaining lines overwrite nothing.
                self._rows_above += lines[index:-1]
                self._row += len(lines) - 1 - index
                self._write_cells(lines[-1])
                return
            self._write_cells(line)

    def _write_cells(self, text: str) -> None:
        if not text:
            return
        cells = self._cells
        start = self._column
        end = start + len(text)
        cells.extend(" " * (start - len(cells)))
        cells[start:end] = array("w", text)
        self._column = end
        if _NUMBER_BOUNDARY_PATTERN.match(cells[end - 1 : end + 3].tounicode()):
            self._marker_column = end
        elif start <= self._marker_column <= end:
            self._marker_column = 0
        if len(cells) > _MAX_LINE_LENGTH + _LINE_LENGTH_SLACK:
            # The ellipsis prevents the truncated line from parsing as a number.
            removed_count = len(cells) - _MAX_LINE_LENGTH - 1
            del cells[:removed_count]
            cells[0] = "…"
            self._column = max(1, end - removed_count)
            self._marker_column = 0

    def _apply_csi_command(self, command: str, parameter: int) -> None:
        """Apply the ECMA-48 control sequence `ESC [ parameter command`. Ignore unknown commands."""
        count = max(1, parameter)
        match command:
            case "A" | "F":
                self._move_to(self._row - count, self._column if command == "A" else 0)
            case "B" | "E":
                self._move_to(self._row + count, self._column if command == "B" else 0)
            case "C":
                self._move_to(self._row, self._column + count)
            case "D":
                self._move_to(self._row, self._column - count)
            case "G" | "`":
                self._move_to(self._row, count - 1)
            case "s":
                self._saved_position = (self._row, self._column)
            case "u" if self._saved_position:
                self._move_to(*self._saved_position)
            case "K":
                start = 0 if parameter else self._column
                self._erase_cells(start, self._column + 1 if parameter == 1 else len(self._cells))
            case "X":
                self._erase_cells(self._column, self._column + count)
            case "P":
                del self._cells[self._column : self._column + count]
                self._marker_column = 0
            case "J" if parameter == 0:
                self._erase_cells(self._column, len(self._cells))
                self._rows_below.clear()
            case "J" | "H" | "f":
                # These depend on the screen's height, which a pipe does not have. Start a new line.
                self._move_to(self._row + len(self._rows_below) + 1, 0)

    def _erase_cells(self, start: int, end: int) -> None:
        if end >= len(self._cells):
            del self._cells[start:]
        else:
            self._cells[start:end] = array("w", " " * (end - start))
        if start <= self._marker_column <= end:
            self._marker_column = 0

    def _move_to(self, row: int, column: int) -> None:
        distance = row - self._row
        for _ in range(min(distance, _MAX_ROW_COUNT + 1)):
            self._move_down()
        for _ in range(min(-distance, len(self._rows_above))):
            # Binary data contains escape sequences by chance, which must not hide later output.
            is_binary = _INVALID_BYTE in self._rows_above[-1] or _INVALID_BYTE in self._cells
            if is_binary or len(self._rows_below) >= _MAX_ROW_COUNT:
                break
            self._switch_row(self._rows_above.pop(), self._rows_below)
            self._row -= 1
        self._column = min(max(0, column), max(len(self._cells), _MAX_PADDING_COLUMN))

    def _move_down(self) -> None:
        self._switch_row(self._rows_below.pop() if self._rows_below else "", self._rows_above)
        self._row += 1

    def _switch_row(self, text: str, destination: list[str]) -> None:
        """Append the cursor's row to `destination`, and make `text` the cursor's row."""
        destination.append(self._format_row())
        self._marker_column = max(0, text.rfind(OVERWRITE_MARKER))
        if self._marker_column:
            text = text[: self._marker_column] + text[self._marker_column + 1 :]
        self._cells = array("w", text)

    def _format_row(self) -> str:
        text = self._cells.tounicode()
        if column := self._marker_column:
            return f"{text[:column]}{OVERWRITE_MARKER}{text[column:]}"
        return text

    def _flush_rows(self) -> None:
        """Pass on the oldest rows, and keep at most `_MAX_ROW_COUNT` of bounded total length."""
        flush_count = max(0, len(self._rows_above) - _MAX_ROW_COUNT)
        kept_length = sum(map(len, self._rows_above[flush_count:]))
        while kept_length > _MAX_LINE_LENGTH:
            kept_length -= len(self._rows_above[flush_count])
            flush_count += 1
        if flush_count:
            self._on_lines(self._rows_above[:flush_count])
            del self._rows_above[:flush_count]
