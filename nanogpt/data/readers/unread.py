"""Formats that are not read. Many are stored as text, which would be trained on in place of their words."""

from pathlib import Path

from nanogpt.errors import UserError
from nanogpt.io.unpacking import open_bytes

_AS_DOCUMENT = "Save it as .docx, .pdf or .txt."
_AS_TABLE = "Save it as .xlsx or .csv."
_KINDS = {
    ".rtf": ("a Rich Text (RTF) document", _AS_DOCUMENT),
    ".doc .docm .dotx .dotm": ("a kind of Word file", _AS_DOCUMENT),
    ".odt .ott .fodt": ("an OpenDocument text", _AS_DOCUMENT),
    ".pages .wpd .wps .one .xps .oxps .djvu": ("a document", _AS_DOCUMENT),
    ".ps .eps": ("a PostScript file", "Convert it to .pdf."),
    ".epub .mobi .azw .azw3 .fb2": ("an e-book", "Convert it to .txt or .docx."),
    ".ppt .pptx .pptm .pps .ppsx .odp .fodp": ("a presentation", "Export it as .pdf."),
    ".xls .xlsb .xlsm .xltx .ods .fods .numbers": ("a kind of spreadsheet", _AS_TABLE),
    ".gdoc .gsheet .gslides": ("a link to a file in Google Drive", "Download that file as .docx, .xlsx or .pdf."),
    ".ipynb": ("a Jupyter notebook", "Export it as Markdown or as a script."),
    ".mht .mhtml .webarchive": ("a web archive", "Save the page as .html."),
    ".eml .mbox .pst": ("e-mail", "Save the messages as .txt or .pdf."),
    ".png .jpg .jpeg .gif .webp .tif .tiff .bmp .heic": ("a picture", "Turn it into text with an OCR program."),
    ".mp3 .wav .m4a .flac .ogg .mp4 .mov .mkv .webm": ("a recording", "Give a transcript of it as .txt."),
    ".7z .rar .tar .tgz .bz2 .xz": ("an archive", "Unpack it, or pack it as .zip."),
    ".sqlite .sqlite3 .mdb .accdb .arrow .feather .npy": ("a data store", "Export its table as .csv."),
}
UNREAD_FORMATS = {suffix: kind for suffixes, kind in _KINDS.items() for suffix in suffixes.split()}

_SIGNATURES = {  # how a file begins whatever it is called: the formats that it is right for, what it is, the way out
    b"%PDF-": ((".pdf",), "a PDF", "End its name with .pdf."),
    b"{\\rtf": ((), *UNREAD_FORMATS[".rtf"]),
    b"PK\3\4": ((".docx", ".xlsx"), "a zip or Office file", "End its name with .zip, .docx or .xlsx."),
    b"\xd0\xcf\x11\xe0": ((), "an old or encrypted Office file", "Save it as .docx or .xlsx, with no password."),
}


def refuse_unread(path: Path, format: str) -> None:
    if format in UNREAD_FORMATS:
        kind, way_out = UNREAD_FORMATS[format]
        raise UserError(f"{path.name} is {kind}, and {format} files are not read. {way_out}")
    with open_bytes(path) as file:
        start = file.read(8)
    for signature, (formats, kind, way_out) in _SIGNATURES.items():
        if start.startswith(signature) and format not in formats:
            raise UserError(f"{path.name} is {kind}, and cannot be read as {format or 'text'}. {way_out}")
