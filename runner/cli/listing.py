"""`runner tasks` and `runner metrics`."""

from runner.cli.display import show_rows
from runner.cli.flags import AsJson


def tasks(as_json: AsJson = False) -> None:
    """List the built-in tasks.

    A task of your own is a TOML file, given to `runner run --task`. It starts from one of these:

    \b
      like = "sd15"
      summary = "Our model on our prompts"
      prompts = "prompts.csv"
      metrics = { clip = "clip_original", sharpness = "sharpness.py" }
      assets.ours.path = "model.py"
      generate.assets.model = "ours"
    """
    from runner.catalog import load_task, task_names

    found = map(load_task, task_names())
    show_rows(
        [{"task": t.name, "summary": t.summary, "metrics": ",".join(t.metrics or t.measures)} for t in found], as_json
    )


def metrics(as_json: AsJson = False) -> None:
    """List the metrics, and what each needs.

    A metric of your own is a Python file, named in --metrics. It gives a number for each sample:

    \b
      # /// script
      # [tool.runner]
      # direction = "higher"
      # ///
      def score(samples):
          return [sample.image.std() for sample in samples]
    """
    from runner.catalog import builtin_catalog

    catalog, rows = builtin_catalog(), []
    for name, metric in catalog.metrics.items():
        reads = " ".join(catalog.extractors[extractor].reads for extractor in metric.extractors)
        needs = "reference" if metric.reference else "pairs" if "pair" in reads else "prompts" * ("prompt" in reads)
        rows.append({"metric": name, "better": metric.direction, "needs": needs, "definition": metric.summary})
    show_rows(rows, as_json)
