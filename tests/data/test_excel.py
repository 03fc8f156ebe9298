import openpyxl
import pytest

from nanogpt.data.readers import ReadOptions, read_records
from nanogpt.data.readers.excel import SheetNeeded, sheet_names
from nanogpt.data.readers.records import ChatColumns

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
    return [list(record.values()) for _, record in read_records(folder / "a.xlsx", ReadOptions(**options))]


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
