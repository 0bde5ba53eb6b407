"""`runner tasks` and `runner metrics`."""

from runner.cli.display import show_rows
from runner.cli.flags import AsJson


def tasks(as_json: AsJson = False) -> None:
    """List the built-in tasks."""
    from runner.catalog import load_task, task_names

    found = map(load_task, task_names())
    show_rows(
        [{"task": t.name, "summary": t.summary, "metrics": ",".join(t.metrics or t.measures)} for t in found], as_json
    )


def metrics(as_json: AsJson = False) -> None:
    """List the metrics, and what each needs."""
    from runner.catalog import builtin_catalog

    catalog, rows = builtin_catalog(), []
    for name, metric in catalog.metrics.items():
        reads = " ".join(catalog.extractors[extractor].reads for extractor in metric.extractors)
        needs = "reference" if metric.reference else "pairs" if "pair" in reads else "prompts" * ("prompt" in reads)
        rows.append({"metric": name, "better": metric.direction, "needs": needs, "definition": metric.summary})
    show_rows(rows, as_json)
