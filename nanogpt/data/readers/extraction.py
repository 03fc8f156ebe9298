"""A script that turns a document on its input into a JSON list of its pages' text, within a limit on its memory.

It imports nothing of this package, so that it starts quickly.
"""

import io
import json
import re
import sys
from contextlib import suppress

ENCRYPTED, DAMAGED, TOO_LARGE = 3, 4, 5  # exit codes
MAX_CHARACTERS = 64 * 10**6

_NOT_CONTENT = "head, script, style, template, noscript, svg, iframe, nav"  # folded text stays: it is a FAQ's answers
_BLOCKS = "address, aside, button, center, details, fieldset, footer, form, header, legend, main, option, summary"
_UNMARKED = ["a", "img", "video", "b", "strong", "i", "em", "code", "kbd", "samp", "hr"]  # only their words are kept


def pdf_pages(content: bytes) -> list[str]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            sys.exit(ENCRYPTED)
        raise
    pages = []
    for page in document:
        text = page.get_textpage().get_text_range()
        pages.append(text.replace("\r\n", "\n").replace("\ufffe", "-\n"))  # PDFium's hyphen at the end of a line
        page.close()
    return pages


def docx_pages(content: bytes) -> list[str]:
    import mammoth

    page = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda _: [], include_embedded_style_map=False)
    return html_pages(re.sub(r' <a href="#\w+note-ref-\d+">↑</a>', "", page.value).encode())  # a note's link back


def html_pages(content: bytes) -> list[str]:
    """Headings, lists and tables keep their shape, as Markdown."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(content.decode(), "lxml")
    for element in page.select(_NOT_CONTENT):
        element.extract()
    for element in page.select(_BLOCKS):
        element.name = "div"  # markdownify would join its words to the next ones
    converter = MarkdownConverter(
        strip=_UNMARKED,
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
        sup_symbol="^",
    )
    text = re.sub(r"(?<=\S)  \n", "\n", converter.convert_soup(page))  # Markdown's line break
    return [re.sub(r"\n{3,}", "\n\n", text)]


def main(kind: str, max_memory: str) -> int:
    with suppress(ImportError, ValueError):  # Windows and macOS have no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (int(max_memory),) * 2)
    sys.setrecursionlimit(10_000)  # old pages leave their tags open, and so nest deeply
    try:
        pages = {"pdf": pdf_pages, "docx": docx_pages, "html": html_pages}[kind](sys.stdin.buffer.read())
    except (MemoryError, RecursionError):
        return TOO_LARGE
    except Exception as error:  # none of the libraries has one class for a damaged file
        sys.stdout.buffer.write(str(error)[:200].encode(errors="replace"))
        return DAMAGED
    if sum(map(len, pages)) > MAX_CHARACTERS:
        return TOO_LARGE
    json.dump([page.replace("\0", "\ufffd").strip() for page in pages], sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
