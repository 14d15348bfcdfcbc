"""Each format's reader gives the cells that were saved, or says why it cannot."""

import bz2
import datetime
import gzip
import lzma
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from sealfed import DataError
from sealfed.config.settings import DataConfig
from sealfed.data.readers import sources
from sealfed.data.readers.sheets import NOTES, ReadOptions

NAMES = ["age", "town", "dose", "label"]
CELLS = [["20", "New York", "0.5", "0"], ["31", "Rome", "?", "1"], ["42", "Oslo", "2", "0"]]
BODY = "".join(",".join(row) + "\n" for row in CELLS)
CSV = "age,town,dose,label\n" + BODY
SPACED = BODY.replace("New York", '"New York"').replace(",", " ")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path, content=None, **settings):
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return sources.read(path, ReadOptions(DataConfig(**settings), ["label"]))


def cells(*arguments, **settings):
    rows = read(*arguments, **settings).rows.astype(object)
    return rows.where(rows.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize("body", [BODY, BODY.replace(",", ", "), BODY.replace(",", "\t"), SPACED])
@pytest.mark.parametrize(
    "title", ["|1x3 Cross validator\n", "Visits\nby town, yearly\n\n", "a\nb\nc\nd\ne\n"]
)
def test_a_title_above_a_file_with_no_header_is_skipped_and_counted(title, body):
    assert cells("rows.test", title + body, columns=NAMES) == CELLS
    assert read("rows.test", columns=NAMES).left_out == {NOTES: len(title.strip().split("\n"))}


def test_a_title_that_a_spreadsheet_padded():
    assert cells("rows.csv", "Visits,,,\n,,,\n" + BODY, columns=NAMES) == CELLS


@pytest.mark.parametrize("first", ["19,Bonn,1", "19", "19,Bonn,1,0,1", "Bonn,1,0"])
def test_a_broken_first_row_is_no_title(first):
    with pytest.raises(DataError, match=r"row 1 has \d cell"):
        read("rows.csv", f"{first}\n{BODY}", columns=NAMES)


@pytest.mark.parametrize(
    "text",
    [
        SPACED,
        SPACED.replace("\n", "  \r\n"),
        '  20 "New York"  0.5\t0\n  31 Rome      ?\t1\n 42  Oslo      2\t0\n',
        SPACED.replace("0.5", "0,5"),
    ],
)
def test_spaces_between_columns(text):
    assert cells("rows.data", text, columns=NAMES) == CELLS
    assert cells("rows.txt", "Visits by town\nage  town dose label\n" + text) == CELLS


def test_rs_row_names_have_no_name_above_them():
    rows = "".join(f'"{n}" {line}' for n, line in enumerate(SPACED.splitlines(True), 1))
    assert cells("rows.txt", '"age" "town" "dose" "label"\n' + rows) == CELLS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,5 2,5 0\n3,5 4,5 1\n", [["1.5", "2.5", "0"], ["3.5", "4.5", "1"]]),
        ("a b,c d,0\ne f,g h,1\n", [["a b", "c d", "0"], ["e f", "g h", "1"]]),
        ("a b\t\t0\nc d\t\t1\n", [["a b", None, "0"], ["c d", None, "1"]]),
    ],
)
def test_where_spaces_and_another_delimiter_both_fit(text, expected):
    assert cells("rows.data", text, columns=["x", "y", "label"]) == expected


def test_a_lost_cell_between_spaces_is_refused():
    with pytest.raises(DataError, match="row 2 has 3 cell"):
        read("rows.data", SPACED.replace("?", ""), columns=NAMES)


@pytest.mark.parametrize("kind", ["dta", "sav", "zsav", "por", "xpt"])
def test_the_files_of_stata_spss_and_sas(kind):
    table = pd.DataFrame({"code": ["007", "", "b"], "dose": [0.5, None, 2], "label": [0.0, 1, 0]})
    if kind == "dta":
        table.to_stata("rows.dta", write_index=False)
    elif kind.endswith("sav"):
        pyreadstat.write_sav(table, f"rows.{kind}", compress=kind == "zsav")
    else:
        (pyreadstat.write_por if kind == "por" else pyreadstat.write_xport)(table, f"rows.{kind}")
    found = cells(f"rows.{kind}")
    assert found == [["007", 0.5, 0], [None, None, 1], ["b", 2, 0]]
    assert type(found[0][2]) is int
    assert cells(f"rows.{kind}.gz", gzip.compress(Path(f"rows.{kind}").read_bytes())) == found


def test_codes_become_their_labels_and_declared_gaps_are_gaps():
    table = pd.DataFrame({"age": [30.0, 999, 50], "label": [1.0, 2, 9]})
    labels = {"label": {1: "ill", 2: "well"}, "age": {999: "refused"}}
    pyreadstat.write_sav(
        table, "rows.sav", variable_value_labels=labels, missing_ranges={"age": [999]}
    )
    assert cells("rows.sav") == [[30, "ill"], [None, "well"], [50, "9"]]


def zipped(content, names=("rows.csv", "__MACOSX/._rows.csv")):
    with zipfile.ZipFile("draft", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return Path("draft").read_bytes()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("kind", PACKERS)
def test_a_compressed_table_is_held_to_the_limit_as_it_unpacks(kind, monkeypatch):
    monkeypatch.setattr(sources, "LARGEST_FILE", 10_000)
    packed = PACKERS[kind](CSV.encode())
    assert cells(f"rows.csv.{kind}", packed) == CELLS
    with pytest.raises(DataError, match="cannot be read"):
        read(f"rows.csv.{kind}", packed[:-12])
    with pytest.raises(DataError, match="unpacks to more than 10,000 bytes"):
        read(f"rows.csv.{kind}", PACKERS[kind]((CSV + BODY * 300).encode()))


def test_an_archive_of_several_files_is_refused():
    with pytest.raises(DataError, match=r"holds 2 files\. Unpack it"):
        read("rows.zip", zipped(CSV, ["a.csv", "b.csv"]))


@pytest.mark.parametrize("path", [".", "*.*"])
def test_a_folder_of_mixed_formats_counts_each_table_once(path):
    Path("east.csv").write_text(CSV)
    for name in ("east.csv.gz", "st.mary.CSV.GZ", "notes.txt.gz", "everything.zip"):
        Path(name).write_bytes(gzip.compress(CSV.encode()))
    for name in ("east.dta", "west.dta"):
        pd.read_csv("east.csv").to_stata(name, write_index=False)
    files = read(path).rows.index.get_level_values("source")
    assert list(map(sources.stem, files)) == ["east"] * 3 + ["st.mary"] * 3 + ["west"] * 3


@pytest.mark.parametrize("kind", ["dta", "sav", "sas7bdat", "xpt", "xlsx", "xls", "ods"])
def test_a_file_that_is_not_what_its_name_says(kind):
    with pytest.raises(DataError, match=f"rows.{kind} cannot be read"):
        read(f"rows.{kind}", CSV)


def workbook(rows, **more):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in more.items():
        book.active[place] = value
    book.save("rows.xlsx")
    return "rows.xlsx"


def test_a_workbooks_cells_and_row_numbers():
    row = [None, 1.0, 0.25, True, "007", datetime.date(2020, 1, 2)]
    path = workbook([[], [None, *"abcd", "label"], [], row])
    assert cells(path) == [["1", "0.25", "True", "007", "2020-01-02 00:00:00"]]
    assert read(path).rows.index.tolist() == [(path, 4)]
    with pytest.raises(DataError, match='no sheet "Data"'):
        read(path, sheet="Data")


def test_a_workbook_with_a_title_an_empty_column_and_no_header():
    path = workbook([["Visits"], [], [1, None, 0], [2, None, 1]])
    assert cells(path, columns=["x", "y", "label"]) == [["1", None, "0"], ["2", None, "1"]]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("AZ1048576", "more than 4.. MB.*stray cell"),
        ("XFD1048576", "more than 4.. MB.*stray cell"),
        ("XFD9", "column 16384 has no name, but row 9"),
    ],
)
def test_a_stray_cell_far_from_the_table(place, message):
    with pytest.raises(DataError, match=message):
        read(workbook([NAMES, *CELLS], **{place: "x"}))


@pytest.mark.parametrize(
    ("megabytes", "message"), [(2, "row 2, column 2 has 2,097,152 characters"), (450, "huge cell")]
)
def test_a_huge_cell(megabytes, message):
    with (
        zipfile.ZipFile(workbook([NAMES, *CELLS])) as small,
        zipfile.ZipFile("huge.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=4) as huge,
    ):
        for name in small.namelist():
            before, cell, after = small.read(name).partition(b"New York")
            with huge.open(name, "w") as part:
                part.writelines([before, *[b"x" * 2**20] * (megabytes if cell else 0), after])
    with pytest.raises(DataError, match=message):
        read("huge.xlsx")


def test_an_opendocument_sheet_whose_rows_repeat_without_end():
    def sheet(rows, columns):
        cell = '<table:table-cell office:value-type="string" office:string-value="{}" {}/>'
        across = f'table:number-columns-repeated="{columns}"'
        content = (
            '<office:document-content><table:table table:name="a">'
            f"<table:table-row>{cell.format('label', '')}</table:table-row>"
            f'<table:table-row table:number-rows-repeated="{rows}">{cell.format("x", across)}'
            "</table:table-row></table:table></office:document-content>"
        )
        with zipfile.ZipFile("rows.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr("content.xml", content)
        return "rows.ods"

    assert cells(sheet(2, 1)) == [["x"], ["x"]]
    with pytest.raises(DataError, match="limit for a workbook of its size"):
        read(sheet(1_000_000, 90))


@pytest.mark.parametrize("depth", [150, 100_000])
@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_json_that_nests_too_deeply(kind, depth):
    rows = ['{"label": 0}', '{"label": ' + "[" * depth + "]" * depth + "}"]
    text = f"[{','.join(rows)}]" if kind == "json" else "\n".join(rows)
    with pytest.raises(DataError, match=r"(it|line 2|row 2) is nested more than 100 levels"):
        read(f"rows.{kind}", text)


def test_json_rows_that_spell_a_key_in_their_own_ways():
    assert cells("rows.jsonl", '{"age": 1, "label": 0}\n{"Age ": 2, "LABEL": 1}') == [
        [1, 0],
        [2, 1],
    ]
    assert cells("rows.jsonl", '{"t": 1, "T": 2, "label": 0}') == [[1, 2, 0]]


@pytest.mark.parametrize("units", ["-,,-,-", "(years),,[mg/dL],-", "---,---,---,---"])
def test_a_row_of_units_below_the_header_is_no_example(units):
    assert cells("rows.csv", CSV.replace("\n", f"\n{units}\n", 1)) == CELLS


def test_an_error_cell_in_a_workbook_is_read_as_its_text():
    path = workbook([["dose", "note", "label"], ["#DIV/0!", '<c t="e">', 0], [2, "#REF!", 1]])
    assert cells(path) == [["#DIV/0!", '<c t="e">', "0"], ["2", "#REF!", "1"]]
