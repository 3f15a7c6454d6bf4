"""Text for the examples: a file of yours, or the prose that comes with Python."""

import codecs
import sys
from pathlib import Path
from pydoc_data.topics import topics

MOST_BYTES = 4 << 20  # the examples never get further than this


def read_text(path: str | None) -> str:
    if path is None:
        return " ".join(" ".join(topics.values()).split())
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES)
    except OSError as error:
        sys.exit(f"cannot read {path!r}: {error.strerror}")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")().decode(data)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return " ".join(text.split())
