"""A comparison for other programs: JSON, Markdown and JUnit XML, and the folder that holds them all."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from runner.contract.errors import InputError
from runner.contract.files import write_whole
from runner.report import REPORT_NAME
from runner.report.tables import remarks, tables
from runner.results.comparison import Comparison
from runner.results.record import Record
from runner.sets.runs import METRICS_NAME, PLAN_NAME
from runner.text import interval_text, markdown_table, markdown_text, one_line, signed

COMPARISON_NAME = "comparison.json"
JUNIT_ELEMENTS = {"failed": "failure", "undecided": "error"}


def as_json(comparison: Comparison) -> str:
    return comparison.model_dump_json(indent=2) + "\n"


def as_markdown(comparison: Comparison) -> str:
    lines = [f"## Gate {comparison.gate}" if comparison.gate else "## Comparison", ""]
    for table in tables(comparison):
        lines += [f"### {markdown_text(table.title)}", "", *markdown_table(table.header, table.rows), ""]
    return "\n".join([*lines, *(f"- {markdown_text(remark)}" for remark in remarks(comparison)), ""])


def as_junit(comparison: Comparison) -> str:
    """A suite for each run and a case for each metric. One without a gate is skipped, since nothing tested it."""
    root = ElementTree.Element("testsuites", name="runner compare")
    for contrast in comparison.contrasts:
        suite = ElementTree.SubElement(root, "testsuite", name=f"{contrast.run} against {comparison.runs[0].label}")
        for name, found in contrast.metrics.items():
            case = ElementTree.SubElement(suite, "testcase", name=one_line(name), classname=contrast.run)
            said = f"{found.verdict}: {signed(found.difference)}, 95% interval {interval_text(found.ci95)}."
            if (gate := contrast.gates.get(name)) is None:
                ElementTree.SubElement(case, "skipped", message=f"Not gated; {said}")
            elif gate.outcome in JUNIT_ELEMENTS:
                ElementTree.SubElement(case, JUNIT_ELEMENTS[gate.outcome], message=gate.message).text = said
            else:
                ElementTree.SubElement(case, "system-out").text = gate.message
        ElementTree.SubElement(suite, "system-out").text = "\n".join(comparison.notes)
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        element.attrib |= {total: str(len(element.findall(f".//{tag}"))) for total, tag in counted.items()}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


FORMATS = {"json": as_json, "markdown": as_markdown, "junit": as_junit}


def write_folder(comparison: Comparison, records: Sequence[Record], folder: Path, *, overwrite: bool) -> None:
    from runner.report.page import render

    if (folder.exists() and not folder.is_dir()) or any((folder / name).exists() for name in (METRICS_NAME, PLAN_NAME)):
        raise InputError(f"{folder} is a file or a run's folder.", "Give the comparison an --output of its own.")
    files = {
        REPORT_NAME: render(records, comparison),
        "summary.md": as_markdown(comparison),
        "junit.xml": as_junit(comparison),
        COMPARISON_NAME: as_json(comparison),
    }
    for name, content in files.items():
        if not overwrite and (folder / name).exists() and (folder / name).read_bytes() != content.encode():
            raise InputError(f"{folder} holds another {name}.", "Choose another --output, or pass --overwrite.")
    for name, content in files.items():
        write_whole(folder / name, content)
