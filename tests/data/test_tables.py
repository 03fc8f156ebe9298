import csv

import openpyxl
import pytest

from nanogpt.data.readers import ReadOptions, read_records
from nanogpt.data.tables import WRITTEN_FORMATS, write_table

FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "-1+cmd|' /C calc'!A0"]
PLAIN = ["007", "-5", "12.5", "+44", "1.50", "12345678901234567890", 'a, "b"\nc', "ü 字"]


def table(cells):
    return [{"text": f"Row {n}", "other": cell} for n, cell in enumerate(cells)]


@pytest.mark.parametrize("format", WRITTEN_FORMATS)
def test_a_table_reads_back_as_it_was_written(tmp_path, format):
    write_table(table(PLAIN), path := tmp_path / f"out{format}")
    assert [record for _, record in read_records(path, ReadOptions())] == table(PLAIN)


def test_no_cell_or_header_becomes_a_formula(tmp_path):
    records = [{"=A1": cell} for cell in FORMULAS]
    write_table(records, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [[f"'{cell}"] for cell in ("=A1", *FORMULAS)]
    write_table(records, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in ("=A1", *FORMULAS)]
