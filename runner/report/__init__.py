"""report.html: one file that works offline. The libraries that render it load only when one is written."""

from pathlib import Path

from runner.contract.files import write_whole
from runner.contract.samples import write_samples
from runner.sets.model import ImageSet, Statistics

REPORT_NAME = "report.html"
SOURCES_NAME = "sources.jsonl"


def add_report(folder: Path, images: ImageSet | Statistics | None = None) -> None:
    """Give a finished run its report, unless it has one. `images` is a scored set that lies outside the folder."""
    if (folder / REPORT_NAME).exists():
        return
    from runner.report.page import render
    from runner.results.record import read_record

    if isinstance(images, ImageSet):
        write_samples(folder / SOURCES_NAME, images.samples)
    write_whole(folder / REPORT_NAME, render([read_record(folder)]))
