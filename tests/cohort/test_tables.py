"""Reading CSV and xlsx tables, and parsing their class labels."""

import openpyxl
import pytest

from histoslam.cohort.labels import parse_class_column
from histoslam.config.cohorts import Target
from histoslam.exceptions import InputError
from histoslam.utils import tables, text
from histoslam.utils.tables import read_table

PLAIN_CSV = "PATIENT,MSI\n007,None\n7,NA\nMüller,0\n"
ROWS = [["007", "None"], ["7", "NA"], ["Müller", "0"]]


def read_rows(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, ["PATIENT"], ["MSI"], **options).rows.to_numpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        *(PLAIN_CSV.replace(",", separator) for separator in (";", "\t", " , ", "|")),
        *(PLAIN_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(PLAIN_CSV.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,\n", ",,\n")),
        PLAIN_CSV.replace("PATIENT,MSI", " patient ,Msi"),
        "Colon cohort; export of May, 2026\n\n" + PLAIN_CSV,
        "Patient\n" + PLAIN_CSV,
        "sep=;\n" + PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace("\n7,", "\n7.0,").replace(",0", ',"0,0"'),
        PLAIN_CSV.replace("\n7,", "\nPATIENT,MSI\n7,"),
        PLAIN_CSV.replace("ü", "u\u0308"),
        'PATIENT,MSI,NOTE\n007,None,"two\nlines, and a comma"\n7,NA,5" wide\nMüller,0\n',
        "#Patient Identifier\tMSI\n#STRING\tSTRING\n"
        + PLAIN_CSV.replace("PATIENT", "PATIENT_ID").replace(",", "\t"),
    ],
)
def test_rows_do_not_depend_on_encoding_delimiter_or_layout(tmp_path, content):
    assert read_rows(tmp_path / "a.csv", content) == ROWS


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_xlsx_values_are_read_as_displayed(tmp_path):
    rows = [["Cohort 2026"], [], [None, "Patient", "MSI"], [None, 12.0, False], [], [None, "007", 1.0]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["hello"]], Data=rows)
    assert read_rows(path) == [["12", "False"], ["007", "1"]]


def test_two_matching_sheets_are_an_error(tmp_path):
    rows = [["PATIENT", "MSI"], ["a", "b"]]
    with pytest.raises(InputError, match=r"\['Old', 'New'\] all fit"):
        read_rows(write_workbook(tmp_path / "a.xlsx", Old=rows, New=rows))


def test_columns_can_be_renamed(tmp_path):
    content = PLAIN_CSV.replace("PATIENT,MSI", "Case,MMR")
    assert read_rows(tmp_path / "a.csv", content, column_names={"PATIENT": "Case", "MSI": "MMR"}) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", PLAIN_CSV.replace("PATIENT", "PATEINT"), "Did you mean 'PATEINT'"),
        ("a.csv", "", "is empty"),
        ("a.csv", "PATIENT,MSI\na,b,c\n", "line 2: more cells"),
        ("a.csv", 'PATIENT,MSI\na,"MSI\nb,MSS\nc,MSS\n', "line 2: a quotation mark"),
        ("a.csv", "PATIENT,MSI,MSI\na,x,y\n", "two columns named MSI"),
        ("a.xlsx", PLAIN_CSV, "not an xlsx"),
        ("a.xls", PLAIN_CSV, "Save it as xlsx"),
        ("a.csv", None, "No such file"),
    ],
)
def test_invalid_table_error_names_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name, content)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(tables, "MAX_CELLS", 5), (text, "MAX_FILE_MB", 1e-5)]
)
def test_table_over_a_size_limit_is_rejected(tmp_path, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InputError, match="limit"):
        read_rows(tmp_path / "a.csv", PLAIN_CSV)


def test_workbook_over_the_uncompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_UNPACKED_MB", 0.001)
    with pytest.raises(InputError, match="unpacks to more"):
        read_rows(write_workbook(tmp_path / "a.xlsx", Data=[["PATIENT"]]))


def parse_classes(values, **target_settings):
    column = {index: [value] for index, value in enumerate(values)}
    return list(parse_class_column(column, Target(column="X", **target_settings), "t.csv").values())


def test_falsy_and_null_like_values_can_be_classes():
    assert parse_classes(["1", "0"], positive=[1.0], negative=[0]) == ["1", "0"]
    assert parse_classes(["TRUE", "FALSE"], positive=True, negative=False) == ["True", "False"]
    assert parse_classes(["V600E", "None", "NA"], positive=["v600e"], negative=["None"]) == [
        "v600e",
        "None",
        "",
    ]
    assert parse_classes(["+", "-"], positive=["+"], negative=["-"]) == ["+", "-"]


@pytest.mark.parametrize(
    "value", ["", "N/A", "n.a.", "#NULL!", "[Not Available]", "unknown", "x_", "Performed but not available"]
)
def test_common_missing_value_marker_has_no_class(value):
    assert parse_classes([value], positive="a", negative="b") == [""]


def test_unlisted_label_is_an_error():
    with pytest.raises(InputError, match=r"t\.csv: X .*'MSI-L', 'None'"):
        parse_classes(["MSI", "MSI-L", "None"], positive="MSI", negative="MSS")


def test_ignored_label_has_no_class():
    assert parse_classes(["MSI", "MSI-L"], positive="MSI", negative="MSS", ignore="MSI-L") == ["MSI", ""]


@pytest.mark.parametrize("value", ["−17.54", "≥89", "5 µm"])
def test_utf8_table_with_one_symbol_is_not_read_as_windows_1252(tmp_path, value):
    path = tmp_path / "clinical.csv"
    path.write_text(
        "PATIENT,VALUE\n" + "".join(f"P{index},{index}.5\n" for index in range(30)) + f"Q,{value}\n", "utf-8"
    )
    assert read_table(path, ["PATIENT", "VALUE"]).rows.VALUE.iloc[-1] == value
