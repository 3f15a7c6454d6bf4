"""Text for the examples: a file of yours, or the prose that comes with Python."""

import sys
from pydoc_data.topics import topics

MOST_CHARACTERS = 4 << 20  # the examples never get further than this


def read_text(path: str | None) -> str:
    if path is None:
        return " ".join(" ".join(topics.values()).split())
    try:
        with open(path, encoding="utf-8-sig") as file:
            return " ".join(file.read(MOST_CHARACTERS).split())
    except OSError as error:
        sys.exit(f"cannot read {path!r}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"cannot read {path!r}: it is not UTF-8 text. Save it as UTF-8")
