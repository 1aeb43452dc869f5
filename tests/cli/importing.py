"""Helpers for tests of `qomax import`."""

import zipfile
from xml.sax.saxutils import escape

from click.testing import CliRunner

from qomax_server.cli.importing import import_results

_RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def run_import(server, study, path, *options, code=0):
    """Run `qomax import` in this process, and return its output or its error message."""
    arguments = [study.name, str(path), *options]
    result = CliRunner().invoke(import_results, arguments, env=server.env, standalone_mode=False)
    assert bool(result.exception) == bool(code), result.exception
    return str(result.exception) if code else result.stdout


def write_workbook(path, sheets, shared_strings=()):
    """Write an .xlsx file. A sheet maps cell references to values, and (N,) is shared string N."""

    def format_row(reference, value):
        match value:
            case str():
                cell = f't="inlineStr"><is><t>{escape(value)}</t></is>'
            case (index,):
                cell = f't="s"><v>{index}</v>'
            case _:
                cell = f't="n"><v>{value}</v>'
        return f'<row><c r="{reference}" {cell}</c></row>'

    def format_relationships(relationships):
        elements = "".join(
            f'<Relationship Id="r{index}" Type="{_RELATIONSHIPS}/{kind}" Target="{target}"/>'
            for index, (kind, target) in enumerate(relationships)
        )
        return f"<Relationships>{elements}</Relationships>"

    sheet_elements = "".join(
        f'<sheet name="{name}" sheetId="{index + 1}" r:id="r{index}"/>'
        for index, name in enumerate(sheets)
    )
    parts = {
        "_rels/.rels": format_relationships([("officeDocument", "xl/workbook.xml")]),
        "xl/workbook.xml": f'<workbook xmlns:r="{_RELATIONSHIPS}">'
        f"<sheets>{sheet_elements}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": format_relationships(
            ("worksheet", f"worksheets/sheet{index}.xml") for index in range(len(sheets))
        ),
        "xl/sharedStrings.xml": "<sst>"
        + "".join(f"<si><t>{text}</t></si>" for text in shared_strings)
        + "</sst>",
    }
    for index, cells in enumerate(sheets.values()):
        rows = "".join(format_row(*item) for item in cells.items())
        parts[f"xl/worksheets/sheet{index}.xml"] = (
            f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
        )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in parts.items():
            archive.writestr(name, xml)
