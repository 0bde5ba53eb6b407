"""Text files as people save them."""

from pathlib import Path

import webencodings

from runner.contract.errors import InputError

MAX_TEXT_BYTES = 1 << 30


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte order mark names."""
    return str(webencodings.decode(data, "utf-8", errors="strict")[0])


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than 1 GB.", "Split it, or keep only the columns needed.")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path} is not UTF-8 text (line {line}), and does not say which encoding it is in.",
            'Save it as UTF-8; in Excel, as "CSV UTF-8".',
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file.", "Save it as UTF-8 text, CSV or JSON.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
