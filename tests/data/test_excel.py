import datetime

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

from nanogpt.data.readers import read_records
from nanogpt.data.readers.delimited import HeaderMissing
from nanogpt.data.readers.excel import SheetNeeded, sheet_names
from nanogpt.data.readers.records import ChatColumns
from tests.data.test_readers import reading

COVER = [["Owner", "Reception"], ["Checked", "June"]]
USUAL = [["question", "answer"], ["Why?", "So."]]
OWN = [["Ask", "Reply"], ["Who?", "Ann."]]


def book_of(**sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def rows_of(book, folder, **options):
    book.save(folder / "a.xlsx")
    return [list(record.values()) for _, record in read_records(folder / "a.xlsx", reading(**options))]


def test_empty_and_hidden_sheets_are_not_offered(tmp_path):
    book = book_of(Cover=COVER, Old=USUAL, Now=OWN)
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert sheet_names(tmp_path / "a.xlsx") == ["Cover", "Now"]


@pytest.mark.parametrize(("first", "second", "asked"), [(COVER, OWN, None), (USUAL, USUAL, None), (COVER, USUAL, "C")])
def test_sheets_are_offered_when_none_is_surely_meant(tmp_path, first, second, asked):
    with pytest.raises(SheetNeeded) as needed:
        rows_of(book_of(A=first, B=second), tmp_path, sheet=asked)
    assert needed.value.choices == ["A", "B"]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, USUAL), ({"sheet": "own "}, OWN), ({"chat": ChatColumns("Ask", "Reply")}, OWN)]
)
def test_a_sheet_is_chosen_by_its_name_or_by_its_columns(tmp_path, options, expected):
    assert rows_of(book_of(Cover=COVER, Usual=USUAL, Own=OWN), tmp_path, **options) == expected[1:]


def test_a_sheet_named_for_another_workbook_does_not_stop_one_with_a_single_sheet(tmp_path):
    said = []
    assert rows_of(book_of(Only=USUAL), tmp_path, sheet="Prices", notify=said.append) == USUAL[1:]
    assert "'Only'" in said[0]
    with pytest.raises(SheetNeeded):
        rows_of(book_of(Only=USUAL, Prices=[]), tmp_path, sheet="Prices")


DAY = datetime.datetime(2024, 2, 1)
SHOWN = [  # a value, its format, what the sheet shows, and what version 0.2.0 read
    (1234.5, '"$"#,##0.00', "$1,234.50", "1234.5"),
    (-8, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$(8.00)", "-8"),
    (9.5, "#,##0.00\\ [$€-407]", "9.50 €", "9.5"),
    (2.675, "0.00", "2.68", "2.675"),
    (42, "00000", "00042", "42"),
    (2 / 3, "0.0%", "66.7%", "66.6666666666667%"),
    (5, '0" %"', "5 %", "500%"),
    (5551234567, "\\(###\\)\\ ###-####", "(555) 123-4567", "5551234567"),
    (4006381333931, "General", "4006381333931", "4006381333931"),
    (1 / 3, "General", "0.333333333", "0.333333333333333"),
    (1e300, "0.00", "1e+300", "1e+300"),
    (DAY, "d mmmm yyyy", "1 February 2024", "2024-02-01"),
    (DAY, "dd.mm.yyyy", "01.02.2024", "2024-02-01"),
    (DAY, "[$-409]d\\.\\ mmm", "1. Feb", "2024-02-01"),
    (DAY, "mm-dd-yy", "2024-02-01", "2024-02-01"),  # built in, and shown in each computer's own order
    (DAY, "[$-407]d\\.\\ mmmm\\ yyyy", "2024-02-01", "2024-02-01"),  # in German
    (datetime.time(14, 30), "h:mm AM/PM", "2:30 PM", "14:30:00"),
    (datetime.time(14, 30, 50), "hh:mm", "14:30", "14:30:50"),
    (datetime.timedelta(hours=30), "[h]:mm", "30:00", "1 day, 6:00:00"),
    (" as  typed", "0.00", " as  typed", " as  typed"),
]


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
@pytest.mark.parametrize(("rules", "expected"), [(None, 2), (2, 3)])
def test_a_cell_reads_as_it_is_shown_and_for_a_stored_run_as_it_did(tmp_path, epoch, rules, expected):
    book = book_of(Data=[["text"], *([case[0]] for case in SHOWN)])
    book.epoch = epoch
    for row, case in enumerate(SHOWN, 2):
        book["Data"].cell(row, 1).number_format = case[1]
    assert rows_of(book, tmp_path, rules=rules) == [[case[expected]] for case in SHOWN]


def with_hidden_parts():
    rows = [["question", "cost", "margin", "answer"], ["Old?", 1, 2, "Gone."], ["Why?", 3, 4, "So."]]
    book = book_of(Data=rows, Later=USUAL)
    book["Data"].row_dimensions[2].hidden = True
    book["Data"].column_dimensions.group("B", "C", hidden=True)
    return book


def test_hidden_rows_and_columns_are_left_out_and_counted(tmp_path):
    said = []
    assert rows_of(with_hidden_parts(), tmp_path, sheet="Data", notify=said.append) == [["Why?", "So."]]
    assert "1 row and 2 columns" in said[0]


def test_a_stored_run_keeps_its_sheet_and_what_is_hidden_in_it(tmp_path):
    assert rows_of(with_hidden_parts(), tmp_path, rules=2) == [["Old?", "1", "2", "Gone."], ["Why?", "3", "4", "So."]]


def test_a_sheet_with_no_header_row_says_so(tmp_path):
    with pytest.raises(HeaderMissing):
        rows_of(book_of(Data=[["Who?", "Ann"], ["Where?", "Here"]]), tmp_path)
