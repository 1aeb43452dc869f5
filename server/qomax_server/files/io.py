"""Text file input with size limits. A path that ends in `.gz` uses gzip."""

import codecs
import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from qomax_server.errors import InvalidArgument

MAX_LINE_CHARACTERS = 2**21


def get_file_format(path: Path) -> str:
    """Return the lowercase extension without `.gz`, such as `csv` for `results.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix.removeprefix(".")


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Re-raise validation and I/O errors as `InvalidArgument`, with `path` as the prefix."""
    try:
        yield
    except (InvalidArgument, OSError, EOFError, zlib.error) as error:
        raise InvalidArgument(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_lines(
    path: Path, *, encoding: str = "utf-8", max_characters: float = math.inf
) -> Iterator[str]:
    """Yield the lines of a regular file, with their line terminators.

    Raises:
        InvalidArgument: The file is not valid in `encoding`, it exceeds `max_characters`, or a
            line reaches `MAX_LINE_CHARACTERS`.
    """
    line_number = 0
    character_count = 0
    with _open_reader(path, encoding) as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            line_number += 1
            character_count += len(line)
            if character_count > max_characters:
                raise InvalidArgument(
                    f"the file exceeds the limit of {max_characters / 2**20:g} MiB"
                )
            if len(line) == MAX_LINE_CHARACTERS:
                raise InvalidArgument(
                    f"line {line_number} exceeds the limit of {MAX_LINE_CHARACTERS / 2**20:g} MiB"
                )
            yield line


def read_text(path: Path, encoding: str, character_count: int) -> str:
    """Return up to `character_count` characters from the start of a regular file."""
    with _open_reader(path, encoding) as file:
        return file.read(character_count)


@contextmanager
def _open_reader(path: Path, encoding: str) -> Iterator[IO[str]]:
    if path.exists() and not path.is_file():
        raise InvalidArgument("the path is not a regular file")
    try:
        # utf-8-sig is UTF-8 with an optional byte-order mark.
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        open_file = gzip.open if path.suffix.lower() == ".gz" else open
        with open_file(path, "rt", encoding=codec, newline="") as file:
            yield file
    except LookupError:
        raise InvalidArgument(f"the encoding {encoding!r} is unknown; try cp1252") from None
    except UnicodeDecodeError as error:
        raise InvalidArgument(
            f"byte {error.object[error.start]:#04x} is not valid {encoding}; save the file as "
            "UTF-8, or for a result file give --encoding, such as cp1252 or utf-16"
        ) from None
