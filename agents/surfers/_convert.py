"""A program that turns the document on its standard input into Markdown: `_convert.py SUFFIX`.

A parser cannot be interrupted, but a process can be killed.
"""

import io
import sys

PAGES = (".htm", ".html")
_WORKBOOKS = (".xlsm", ".xlsx")
_CONVERTERS = {
    ".docx": "DocxConverter",
    ".pdf": "PdfConverter",
    ".pptx": "PptxConverter",
    **dict.fromkeys(PAGES, "HtmlConverter"),
}
SUFFIXES = sorted([*_CONVERTERS, *_WORKBOOKS])


def convert(data: bytes, suffix: str) -> str:
    """A page must be in UTF-8."""
    if suffix in _WORKBOOKS:  # markitdown reads them through pandas, which retypes cells
        from greenroom.agents.surfers._workbook import workbook_markdown

        return workbook_markdown(data)

    import markitdown

    # With every converter on, a damaged document passes for text, and sound is sent to a web service.
    reader = markitdown.MarkItDown(enable_builtins=False)
    reader.register_converter(getattr(markitdown.converters, _CONVERTERS[suffix])())
    info = markitdown.StreamInfo(extension=suffix, charset="utf-8" if suffix in PAGES else None)
    return reader.convert_stream(io.BytesIO(data), stream_info=info).markdown


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(convert(sys.stdin.buffer.read(), sys.argv[1]).encode(errors="replace"))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
