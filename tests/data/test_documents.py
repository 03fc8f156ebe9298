import gzip
import io
import subprocess

import pytest

from nanogpt.data import resolve
from nanogpt.data.corpus import Corpus
from nanogpt.data.readers import ReadOptions
from nanogpt.data.readers import documents as reader
from nanogpt.data.resolve import local_files, resolve_uploads
from nanogpt.errors import UserError
from tests.data.test_readers import documents, reading
from tests.io.test_files import RUSSIAN, zipped

WORDS = "The mill turns at noon."
PAGE = f"<!doctype html><style>p {{ color: red }}</style><script>let n = 1</script><p>{WORDS}</p>"
RTF = "{\\rtf1\\ansi The mill turns at noon.\\par}"
PASSWORD = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<01> <01>]"


def pdf(*pages, trailer=""):
    """Each page is its lines."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    objects.append("<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>")
    for n, lines in enumerate(pages):
        drawn = "BT /F 12 Tf 14 TL 50 700 Td " + "".join(f"({line}) Tj T* " for line in lines) + "ET"
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Resources << /Font << /F 3 0 R >> >>"
        objects += [
            f"<< {page} /Contents {5 + 2 * n} 0 R >>",
            f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream",
        ]
    body = "".join(f"{n} 0 obj\n{each}\nendobj\n" for n, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF\n".encode()


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*runs):
    return f"<w:p>{''.join(runs)}</w:p>"


def docx(*blocks):
    file, space = io.BytesIO(), "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    zipped(
        file, {"word/document.xml": f'<w:document xmlns:w="{space}"><w:body>{"".join(blocks)}</w:body></w:document>'}
    )
    return file.getvalue()


EACH_KIND = {"a.pdf": pdf([WORDS]), "b.docx": docx(paragraph(run(WORDS))), "c.HTM": PAGE.encode()}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [folder / name for name in files]


@pytest.mark.parametrize("way", ["folder", "zip", "upload"])
def test_documents_give_their_words_however_they_arrive(tmp_path, way):
    files = EACH_KIND | {"d.txt": WORDS}
    paths = write(tmp_path / "in", files)
    if way == "upload":
        source, _ = resolve_uploads(paths, reading(), tmp_path / "train.parquet")
        pieces = list(Corpus(source, tmp_path).pieces())
    else:
        name = zipped(tmp_path / "a.zip", files) if way == "zip" else str(tmp_path / "in")
        pieces = list(resolve.read_files(local_files(name, reading()), reading()))
    assert ("".join(piece.content for piece in pieces), sum(piece.ends for piece in pieces)) == (WORDS * 4, 4)


def test_a_pdf_gives_its_pages_in_order_and_counts_those_with_no_text(tmp_path):
    said, content = [], gzip.compress(pdf(["A well-", "known mill"], [], ["Its wheel"]))
    assert documents(tmp_path, "a.pdf.gz", content, notify=said.append) == ["A well-\nknown mill\n\nIts wheel"]
    assert "1 of 3" in said[0]


def test_a_word_file_gives_its_tables_and_its_text_as_last_edited(tmp_path):
    edits = f"<w:del><w:r><w:delText>ten</w:delText></w:r></w:del><w:ins>{run('noon.')}</w:ins>"
    rows = [("Ticket", "Price"), ("Child", "£4")]
    table = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(run(cell))}</w:tc>' for cell in row)}</w:tr>" for row in rows)
    content = docx(paragraph(run("The m"), run("ill", "<w:b/>"), run(" turns at "), edits), f"<w:tbl>{table}</w:tbl>")
    assert documents(tmp_path, "a.docx", content) == [f"{WORDS}\n\n| Ticket | Price |\n| --- | --- |\n| Child | £4 |"]


def test_a_page_keeps_its_shape_and_loses_its_markup(tmp_path):
    page = """<?xml version="1.0"?><html><head><title>Tab</title></head><body><nav><a href="/">Home</a></nav>
        <h1>Visits</h1><!-- draft --><p>Tea &amp; <a href="x">cake</a>,<br>a_b * <em>c</em><img src="y"></p>
        <details><summary>Dogs?</summary>On a lead.</details><ol><li>Ring<li>Wait</ol><pre>if x:\n    go()</pre>"""
    expected = (
        "# Visits\n\nTea & cake,\na_b * c\n\nDogs?\n\nOn a lead.\n\n1. Ring\n2. Wait\n\n```\nif x:\n    go()\n```"
    )
    assert documents(tmp_path, "a.html", page) == [expected]


def test_a_page_that_never_closes_its_tags_is_read_to_its_end(tmp_path):
    assert documents(tmp_path, "a.html", "<font>word " * 600)[0].split() == ["word"] * 600


@pytest.mark.parametrize(
    ("text", "declared", "saved_as"),
    [(RUSSIAN, "windows-1251", "cp1251"), (RUSSIAN, "no-such", "utf-16"), ("“Café”", "iso-8859-1", "cp1252")],
)
def test_a_page_is_read_in_the_encoding_that_it_names(tmp_path, text, declared, saved_as):
    assert documents(tmp_path, "a.html", f'<meta charset="{declared}"><p>{text}'.encode(saved_as)) == [text.strip()]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf([], []), "scan"),
        ("a.pdf", pdf([WORDS], trailer=PASSWORD), "encrypted"),
        ("a.pdf", pdf(["\\001\\004\\005\\006"]), "fonts"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj", "PDF"),
        ("a.docx", docx(), "no text"),
        ("a.docx", docx()[:-30], "DOCX"),
        ("a.docx", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"),
        ("a.rtf", RTF, "RTF"),
        ("a.txt", RTF, "RTF"),
        ("a", pdf([WORDS]), "PDF"),
        ("a.csv", docx(), "xlsx"),
        ("a.ipynb", '{"cells": []}', "notebook"),
        ("a.xls", "<table><td>1</table>", "spreadsheet"),
        ("a.ODT", docx(), "OpenDocument"),
        ("a.pptx", docx(), "presentation"),
        ("a.epub", docx(), "e-book"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_what_gives_no_words_is_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=f"^{name} .*{cause}"):
        documents(tmp_path, name, content)


def test_a_document_that_needs_too_much_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_MEMORY", 100 * 10**6)
    with pytest.raises(UserError, match="memory"):
        documents(tmp_path, "a.docx", docx("<w:p/>" * 10**6))


def test_a_document_that_takes_too_long_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_SECONDS", 0)
    with pytest.raises(UserError) as refused:
        documents(tmp_path, "a.html", PAGE)
    assert isinstance(refused.value.__context__, subprocess.TimeoutExpired)


@pytest.mark.parametrize(
    ("names", "pattern", "expected"),
    [
        ("a.py b.c c.html d.ipynb e.rtf", "", "a.py b.c c.html"),
        ("a.html b.css c.js", "", "a.html"),
        ("a.css b.js", "", "a.css b.js"),
        ("a.jsonl b.pdf", "", "a.jsonl"),
        ("a.md b.docx c.odt d.py", "", "a.md b.docx"),
        ("a.jsonl b.pdf c.rtf d.js", "*", "a.jsonl b.pdf d.js"),
        ("a.rtf", "", "a.rtf"),  # to be refused by name
    ],
)
def test_which_of_a_folders_files_are_read(tmp_path, names, pattern, expected):
    write(tmp_path, dict.fromkeys(names.split(), "text"))
    said = []
    found = local_files(str(tmp_path / pattern), ReadOptions(notify=said.append))
    assert [path.name for path in found] == expected.split()
    assert all(name in said[0] for name in set(names.split()) - set(expected.split()))


@pytest.mark.parametrize(
    ("members", "expected"),
    [({"a.html": PAGE, "b.css": "p {}", "c.rtf": RTF}, [PAGE, "p {}", RTF]), ({"a.html": PAGE, "b.txt": "B"}, ["B"])],
)
def test_a_stored_run_goes_on_with_the_files_and_the_source_that_it_began_on(tmp_path, members, expected):
    zipped(tmp_path / "a.zip", members)
    assert [piece.content for piece in resolve.read_files([tmp_path / "a.zip"], reading(rules=2))] == expected
