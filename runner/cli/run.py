"""`runner run`. The flags depend on the task, so the task is read first and the command built for it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from runner.cli.compare import NoWorseWithin, show_comparison
from runner.cli.display import show_evaluation, show_json, show_table
from runner.cli.flags import AsJson, new_app, with_flags
from runner.contract.errors import InputError
from runner.options import Generating, Scoring, Setup, Spreading, flag_name

PASS_ARGUMENTS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
SWEEPS = "A list of values, such as --steps 20,8,4, runs each and compares them with the first."
TaskName = Annotated[str, typer.Option("--task", metavar="NAME", help="One of `runner tasks`, or a manifest's path.")]


def choose_task(context: typer.Context, task: TaskName = "") -> None:
    """Generate a task's samples and score them."""
    from runner.catalog import load_task
    from runner.running.sweeps import sweepable
    from runner.running.task_options import SelfMeasuring, option_group

    manifest = load_task(task) if task else None
    groups = [option_group(manifest)] if manifest else []
    groups += [SelfMeasuring] if manifest and manifest.measures else [Generating, Scoring]
    summary = (
        f"{manifest.summary}." if manifest else "Generate and score. With --task, --help shows that task's options."
    )
    app = new_app()
    defaults, lists = (manifest.defaults, sweepable(manifest)) if manifest else ({}, [])
    app.command(help=f"{summary} {SWEEPS}")(with_flags(*groups, Setup, Spreading, defaults=defaults, lists=lists)(run))
    arguments = ["--task", task, *respelled(context.args, manifest.aliases)] if manifest else context.args
    app(arguments, prog_name="runner run")


def respelled(arguments: list[str], aliases: dict[str, str]) -> Iterator[str]:
    """Flags as another tool spells them: under the task's aliases, or with underscores."""
    for argument in arguments:
        flag = re.fullmatch(r"--(\w+)(=.*)?", argument, re.DOTALL)
        yield flag_name(aliases.get(flag[1], flag[1])) + (flag[2] or "") if flag else argument


def run(
    task: TaskName,
    output: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Default: runs/TASK-DIGEST.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show downloads and GPU memory; run nothing.")] = False,
    export_samples: Annotated[Path | None, typer.Option(metavar="FILE", help="Only write the sample list.")] = None,
    no_worse_within: NoWorseWithin = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    from runner import running
    from runner.catalog import load_task
    from runner.running import preview, sweeps

    if export_samples and load_task(task).measures:
        raise InputError(f"The task {task} has no sample list: its model decides the examples.", "Run it instead.")
    planned = sweeps.variants(task, options)
    if len(planned) > 1 or no_worse_within:
        if export_samples:
            raise InputError("--export-samples writes the list of one run.", "Give each option one value.")
        if dry_run:
            _show_previews({label: preview.dry_run(task, **chosen) for label, chosen in planned.items()}, as_json)
        else:
            swept = sweeps.sweep(task, output=output, no_worse_within=no_worse_within or (), **options)
            show_comparison(swept, "json" if as_json else "table")
        return
    [options] = planned.values()
    if export_samples:
        count = preview.export_samples(task, export_samples, **options)
        show_json({"samples": count}) if as_json else print(f"Wrote {count:,} samples to {export_samples}")
    elif dry_run:
        (show_json if as_json else _show_preview)(preview.dry_run(task, **options))
    else:
        show_evaluation(running.run(task, output=output, **options), as_json=as_json)


def _show_previews(previews: dict[str, dict[str, Any]], as_json: bool) -> None:
    if as_json:
        show_json(previews)
        return
    for label, preview in previews.items():
        print(f"Run {label}")
        _show_preview(preview)


def _show_preview(preview: dict[str, Any]) -> None:
    from runner.progress import size_text

    work = f"{preview['images']:,} images" if "images" in preview else f"{preview['samples'] or 'all'} examples"
    print(f"{preview['task']}: {work}, scored by {', '.join(preview['metrics'])}.")
    print(f"Runs on {preview['device']} ({preview['backend']}). To build: {', '.join(preview['builds']) or 'nothing'}.")
    if needs := [f"{size_text(size)} to {stage}" for stage, size in preview["gpu_bytes"].items()]:
        print(f"GPU memory needed: {', '.join(needs)}")
    rows = [
        (d["name"], size_text(d["bytes"]) if d["bytes"] else "unknown", d["source"], d["licence"])
        for d in preview["downloads"]
    ]
    show_table(["download", "size", "source", "licence"], rows) if rows else print("Nothing to download.")
