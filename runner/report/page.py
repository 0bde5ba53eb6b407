"""Filling the template. Everything is escaped, and the page's own policy lets it load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from runner import text
from runner.report import charts, tables
from runner.report.gallery import gallery_of
from runner.report.remarks import run_remarks
from runner.results.comparison import Comparison
from runner.results.record import Record, flattened

TEMPLATES = Path(__file__).parent / "templates"
MAX_LISTED = 200


def render(records: Sequence[Record], comparison: Comparison | None = None) -> str:
    """The page of one run, or of a comparison of several."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else text.printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": text.number,
        "interval": text.interval_text,
        "setting": text.setting_text,
        "shortened": text.shortened,
        "thousands": lambda count: "?" if count is None else f"{count:,}",
    }
    environment.globals |= {"charts": charts, "tables": tables, "run_remarks": run_remarks, "MAX_LISTED": MAX_LISTED}
    script, style = ((TEMPLATES / name).read_text(encoding="utf-8") for name in ("gallery.js", "report.css"))
    return environment.get_template("report.html").render(
        records=records,
        comparison=comparison,
        gallery=gallery_of(records),
        facts={part: _side_by_side(records, part) for part in ("protocol", "subject", "provenance")},
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _side_by_side(records: Sequence[Record], part: str) -> dict[str, list[object]]:
    runs = [flattened(getattr(record.evaluation, part)) for record in records]
    return {name: [run.get(name) for run in runs] for fields in runs for name in fields}
