"""Reports on request, for one run or several."""

from collections.abc import Iterable
from pathlib import Path

from runner.comparison import compare_records
from runner.contract.errors import InputError
from runner.contract.files import write_whole
from runner.report import REPORT_NAME
from runner.report.page import render
from runner.results.record import read_records


def write_report(
    *runs: str | Path, output: str | Path | None = None, vary: str | Iterable[str] = (), overwrite: bool = False
) -> Path:
    records = read_records(runs)
    is_single = len(records) == 1
    default = (records[0].path if is_single and records[0].path.is_dir() else Path()) / REPORT_NAME
    path = Path(output).expanduser() if output else default
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} is no name for a report.", "Give --output a file name that ends in .html.")
    page = render(records, None if is_single else compare_records(records, vary, {}, {})).encode()
    if path.exists() and not overwrite and path.read_bytes() != page:
        raise InputError(f"{path} exists, with other content.", "Choose another --output, or pass --overwrite.")
    write_whole(path, page)
    return path
