"""A program that turns the document on its standard input into Markdown: `_convert.py SUFFIX`.

A parser cannot be interrupted, but a process can be killed.
"""

import io
import sys

CONVERTERS = {
    ".docx": "DocxConverter",
    ".htm": "HtmlConverter",
    ".html": "HtmlConverter",
    ".pdf": "PdfConverter",
    ".pptx": "PptxConverter",
    ".xlsx": "XlsxConverter",
}


def convert(data: bytes, suffix: str) -> str:
    import markitdown
    import pandas

    pandas.set_option("display.float_format", "{:.15g}".format)  # as Excel does; the default rounds to 6
    # With every converter on, a damaged document passes for text, and sound is sent to a web service.
    reader = markitdown.MarkItDown(enable_builtins=False)
    reader.register_converter(getattr(markitdown.converters, CONVERTERS[suffix])())
    info = markitdown.StreamInfo(extension=suffix)
    return reader.convert_stream(io.BytesIO(data), stream_info=info).markdown


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(convert(sys.stdin.buffer.read(), sys.argv[1]).encode(errors="replace"))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
