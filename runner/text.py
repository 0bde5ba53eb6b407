"""Numbers and users' text, as every output writes them."""

import json
import re
from collections.abc import Iterable, Sequence

# Control codes, direction overrides, and what neither UTF-8 nor XML can hold.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&!#~$@=]|:(?=\S)|(?<=www)\.")

# A login before a web address's host, or a query parameter that grants access.
URL_CREDENTIALS = re.compile(
    r"(?:(?<=http://)|(?<=https://))[^/\s]+@"
    r"|(?<=[?&])[\w-]*(?:token|secret|password|signature|credential|api_?key|\bsig)=[^&#\s]+",
    re.IGNORECASE,
)


def without_credentials(text: str) -> str:
    return URL_CREDENTIALS.sub(lambda found: "" if found[0].endswith("@") else f"{found[0].split('=')[0]}=-", text)


def number(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.4f}" if abs(value) >= 0.01 or not value else f"{value:.3g}"


def signed(value: float) -> str:
    return "+" * (value > 0) + number(value)


def interval_text(ends: Sequence[float] | None) -> str:
    return " to ".join(map(number, ends)) if ends else "-"


def listed(given: str | Iterable[str]) -> list[str]:
    """The values of an option that may be repeated, or hold several with commas."""
    return [part.strip() for text in ([given] if isinstance(given, str) else given) for part in text.split(",")]


def printable(text: object) -> str:
    return UNPRINTABLE.sub("?", str(text))


def one_line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def setting_text(value: object) -> str:
    """A protocol's value. A whole digest fits."""
    if value is None:
        return "not set"
    return shortened(
        one_line(value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)), 120
    )


def markdown_text(text: object) -> str:
    return MARKDOWN_SIGNS.sub(r"\\\g<0>", one_line(text))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(markdown_text, cells))} |" for cells in (header, *rows)]
    return [lines[0], "|" + " --- |" * len(header), *lines[1:]]
