"""`runner.sweep`: a run for each combination of listed values, then their comparison."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.catalog import load_task, look_up
from runner.catalog.models import Task
from runner.contract.errors import InputError, ResourceError, all_at_once
from runner.contract.files import write_whole
from runner.digests import digest_json
from runner.options import flag_name
from runner.progress import say
from runner.results.folder import RunFolder, is_vacant
from runner.running import run
from runner.running.job import Job
from runner.running.jobs import new_job
from runner.store import Store

if TYPE_CHECKING:
    from runner.comparison.gates import Margins
    from runner.results.comparison import Comparison

SWEEP_NAME = "sweep.json"
MAX_RUNS = 100
# The runs differ only in what was listed, so whatever follows from that is declared.
VARIED = ("sampler", "seed", "size")


def sweepable(task: Task) -> list[str]:
    """The options that take a list. Those that set the reference do not: all runs are measured against one."""
    own = [name for name, o in task.options.items() if o.choices or o.type in ("int", "float", "clock")]
    return ["model", *(name for name in own if name not in task.generate.reference_from.values()), "seed"]


def variants(task: str | Path, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each run's options, by a label that can name its folder. Without a list there is one run."""
    manifest = load_task(str(task))
    lists = {name: _values(manifest, name, options[name]) for name in sweepable(manifest) if name in options}
    swept = {name: values for name, values in lists.items() if len(values) > 1}
    shared = options | {name: values[0] for name, values in lists.items()}
    combinations = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    if len(combinations) > MAX_RUNS:
        raise InputError(f"These lists make {len(combinations):,} runs.", f"Shorten them to {MAX_RUNS} or fewer.")
    labels = ["_".join(f"{name}-{_short(value)}" for name, value in chosen.items()) for chosen in combinations]
    counts = Counter(label.lower() for label in labels)
    return {
        label + f"_{position}" * (counts[label.lower()] > 1): shared | chosen
        for position, (label, chosen) in enumerate(zip(labels, combinations, strict=True), 1)
    }


def _values(task: Task, name: str, given: Any) -> list[Any]:
    """A model, a choice or a clock's file may have a comma in its name."""
    is_name = name == "model" or (name in task.options and given in task.options[name].choices)
    if isinstance(given, str) and "," in given and not is_name and not os.path.isfile(given):  # noqa: PTH113
        given = [part.strip() for part in given.split(",")]
    values = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if len(values) > 1 and ("" in values or len(set(map(str, values))) < len(values)):
        raise InputError(f"{flag_name(name)} lists a value twice, or an empty one.", "Give each value once.")
    return values or [None]


def _short(value: object) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(str(value)).name)[:40]


def sweep(
    task: str | Path, *, output: str | Path | None = None, no_worse_within: "Margins" = (), **options: Any
) -> "Comparison":
    """Run each combination of the options given as lists, and compare the later runs with the first.

    Takes the keywords of `runner.run`. The same call resumes.
    """
    from runner.comparison import compare_records
    from runner.comparison.formats import write_folder
    from runner.comparison.gates import parse_margins
    from runner.results.record import read_record

    accepted = parse_margins(no_worse_within, "--no-worse-within")
    planned = variants(task, options)
    if accepted and len({str(chosen.get("steps")) for chosen in planned.values()}) < 2:
        raise InputError("--no-worse-within finds the fewest of several steps.", "List them, as in --steps 20,12,8.")
    if len(planned) < 2:
        raise InputError("A sweep needs a list of values, such as steps=[4, 8].", "For one run, call `runner.run`.")
    folder = Path(output).expanduser() if output else None
    _check(str(task), planned, folder, accepted)
    records = []
    for position, (label, chosen) in enumerate(planned.items(), 1):
        say(f"Run {position} of {len(planned)}: {label}")
        evaluation = run(task, output=folder and folder / label, **chosen)
        assert evaluation.folder
        records.append(replace(read_record(evaluation.folder), label=label))
    comparison = compare_records(records, VARIED, {}, accepted)
    name = f"{records[0].evaluation.task}-sweep-{digest_json([record.path.name for record in records])[:8]}"
    comparison.folder = folder or Path("runs", name)
    write_folder(comparison, records, comparison.folder, overwrite=True)
    return comparison


def _check(task: str, planned: dict[str, dict[str, Any]], folder: Path | None, judged: Iterable[str]) -> None:
    """A wrong value at the end of a list is found before the first run. Claims the folder for this sweep."""
    from runner.running.self_measured import SelfMeasuredJob

    make_job = SelfMeasuredJob if load_task(task).measures else new_job
    with closing(Store()) as store:
        settings, missing = {}, []
        for label, chosen in planned.items():
            job = make_job(store, task, chosen)
            settings[label] = job.settings
            measured = job.scorer.selection.metrics if isinstance(job, Job) else job.task.measures
            for name in judged:
                look_up("measured metric", name, measured)
            try:
                if job.session.setup.offline:
                    job.provide()
            except ResourceError as error:
                missing.append(error)
        if missing:
            raise all_at_once(missing)
    if folder is None:
        return
    listing, marker = json.dumps({"runs": list(planned)}, indent=2) + "\n", folder / SWEEP_NAME
    for label in planned:
        RunFolder(folder / label).check({"settings": settings[label]})
    if folder.exists() and not is_vacant(folder) and not (marker.is_file() and marker.read_bytes() == listing.encode()):
        raise InputError(
            f"{folder} holds something other than this sweep.", "Choose another --output; nothing here was changed."
        )
    write_whole(marker, listing)
