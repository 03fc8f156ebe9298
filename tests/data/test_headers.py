import pytest

from nanogpt.data.readers import ReadOptions, read_records
from nanogpt.data.readers.delimited import HeaderMissing
from tests.data.test_readers import documents

PRICES = [f"Tea costs £{n},50\nand cake, more" for n in range(5)]


@pytest.mark.parametrize("rules", [None, 2, 3])
@pytest.mark.parametrize(
    ("top", "row"), [("sep=;\ntext", '"{}"'), ('"sep=;"\nid;text', '7;"{}"'), ("sep=:\nid:text", '7:"{}"')]
)
def test_a_sep_line_names_the_delimiter_whatever_the_text_holds(tmp_path, top, row, rules):
    content = "\r\n".join([top, *map(row.format, PRICES)]).encode("utf-8-sig")
    assert documents(tmp_path, "a.csv", content, rules=rules) == PRICES


def test_one_column_of_any_name_is_read_under_a_sep_line(tmp_path):
    assert documents(tmp_path, "a.csv", "sep=;\nremark\nOne, two\nThree, four\n") == ["One, two", "Three, four"]


@pytest.mark.parametrize(
    "content",
    [
        "Is it far?,Not very\nIs it steep?,A little\n",
        "Parking,There is some behind the hall.\nToilets,They are upstairs.\n",
        "Loved it,good\nToo long,bad\nA treat,good\n",
        "The path follows the river.\nIt ends at a weir.\n",
        "1,Apples\n2,Pears\n",
    ],
)
def test_a_table_with_no_header_row_says_so(tmp_path, content):
    with pytest.raises(HeaderMissing):
        documents(tmp_path, "a.csv", content)


@pytest.mark.parametrize("header", ["Name,What did you like best?", "Frage,Antwort", "Guest,Room or table no."])
def test_an_unusual_header_is_still_a_header(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\nAnn,The garden\n{header}\nBob,The view\n")
    records = [record for _, record in read_records(tmp_path / "a.csv", ReadOptions())]
    assert [list(record) for record in records] == [header.split(",")] * 2


@pytest.mark.parametrize("options", [{"column": "Describe your stay here."}, {"rules": 2}])
def test_a_sentence_is_a_header_if_the_user_or_a_stored_run_says_so(tmp_path, options):
    assert documents(tmp_path, "a.csv", "Describe your stay here.\nQuiet\n", **options) == ["Quiet"]
