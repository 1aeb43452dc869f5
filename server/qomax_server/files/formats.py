"""Select the reader of a result file by its extension."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from qomax_server.errors import InvalidArgument
from qomax_server.files.csv_table import CSVTable
from qomax_server.files.io import get_file_format, read_lines, read_text
from qomax_server.files.json_table import MAX_ARRAY_CHARACTERS, JSONArrayTable, JSONLinesTable
from qomax_server.files.options import ResultFileOptions
from qomax_server.files.table import Table
lazy from qomax_server.files.excel_table import ExcelTable
lazy from qomax_server.files.parquet_table import ParquetTable

_JSON_FORMATS = frozenset({"json", "jsonl", "ndjson"})
_MODULE_BY_FORMAT = frozendict(
    xlsx="python_calamine", xlsm="python_calamine", parquet="pyarrow", pq="pyarrow"
)
_ADVICE_BY_FORMATS = frozendict(
    {
        ("arff",): "replace the lines up to @DATA with one line of comma-separated column names, "
        "and rename the file to .csv",
        ("xls", "xlsb", "ods", "numbers"): "save the sheet as .xlsx or .csv",
        ("zip", "tar", "tgz", "7z", "bz2", "xz", "zst"): "extract or decompress the file first",
        ("db", "sqlite", "sqlite3"): "export a qomax study with `qomax export STUDY FILE --db DB`, "
        "or an Optuna study with study.trials_dataframe().to_csv(FILE)",
        ("pkl", "pickle", "joblib", "feather", "arrow", "h5", "hdf5", "npy", "npz", "orc"): (
            "load it into a pandas DataFrame, and write that with to_csv(FILE)"
        ),
        ("html", "htm", "xml", "yaml", "yml", "toml", "tex", "pdf"): (
            "write the results as CSV, with a header and one row per trial"
        ),
    }
)


def open_table(path: Path, options: ResultFileOptions, max_characters: float) -> Table:
    """Open `path` in the format of its extension. An unknown extension is read as CSV."""
    file_format = get_file_format(path)
    for formats, advice in _ADVICE_BY_FORMATS.items():
        if file_format in formats:
            raise InvalidArgument(f"the format .{file_format} is not supported; {advice}")
    if path.exists() and not path.is_file():
        raise InvalidArgument("the path is not a regular file")
    if module := _MODULE_BY_FORMAT.get(file_format):
        if path.suffix.lower() == ".gz":
            raise InvalidArgument(f"a .{file_format} file must be decompressed first")
        if not find_spec(module):
            raise InvalidArgument(
                f"reading .{file_format} requires {module}. Install the tables extra: "
                'in the qomax source directory, run pip install ".[tables]"'
            )
        if module == "pyarrow":
            return ParquetTable(path, options.required_columns, max_characters)
        return ExcelTable(path, options.required_columns, options.sheet)
    open_lines = partial(read_lines, path, encoding=options.encoding, max_characters=max_characters)
    if file_format not in _JSON_FORMATS:
        return CSVTable(open_lines, options.required_columns)
    if not read_text(path, options.encoding, 2**16).lstrip().startswith("["):
        return JSONLinesTable(open_lines)
    text = read_text(path, options.encoding, MAX_ARRAY_CHARACTERS + 1)
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise InvalidArgument(
            f"the JSON array exceeds the limit of {MAX_ARRAY_CHARACTERS / 2**20:g} MiB; "
            "convert it to JSON Lines with jq -c '.[]'"
        )
    return JSONArrayTable(text)
