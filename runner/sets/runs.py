"""A finished run folder as a set: its images, with the prompts and seeds that made them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.contract.errors import InputError
from runner.contract.samples import Sample
from runner.sets.folders import list_folder
from runner.sets.model import ImageSet
from runner.store import Store

PLAN_NAME = "plan.json"
METRICS_NAME = "metrics.json"
ROWS_NAME = "samples.jsonl"
REFERENCE_NAME = "reference"
ROW_FIELDS = ("id", "seed", "prompt", "group", "repeat", "metadata", "image")
INFLUENCE = "_influence"


def is_run_folder(folder: Path) -> bool:
    return (folder / PLAN_NAME).is_file() and (folder / "stages").is_dir()


def read_rows(folder: Path) -> list[dict[str, Any]]:
    try:
        with (folder / ROWS_NAME).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file if line.strip()]
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / ROWS_NAME} cannot be read: {error}.", "Restore it, or run again.") from None


def list_run(store: Store, folder: Path) -> ImageSet:
    if not (folder / METRICS_NAME).exists():
        raise InputError(f"The run in {folder} has not finished.", "Run its command again to resume it.")
    rows = read_rows(folder)
    if not all(row.get("image") for row in rows):
        raise InputError(
            f"{folder} holds a result, but not all of its images.",
            "Give the images' own folder, or run again without --keep-images.",
        )
    fields = ("id", "prompt", "seed", "metadata", "group", "repeat")
    described = [Sample(**{key: row[key] for key in fields if key in row}) for row in rows]
    return list_described(store, folder, described, [row["image"] for row in rows])


def list_own_reference(store: Store, folder: Path) -> ImageSet:
    """The reference images that a run generated itself, which have its images' file names."""
    rows = read_rows(folder)
    names = [row["image"].partition("/")[2] for row in rows]
    return list_described(store, folder / REFERENCE_NAME, [Sample(row["id"]) for row in rows], names)


def list_described(store: Store, folder: Path, samples: list[Sample], files: list[str]) -> ImageSet:
    """Samples that we know already, each with the file of that name in `folder`."""
    found = list_folder(store, folder, only=files)
    pairs = zip(samples, found.samples, strict=True)
    return replace(found, samples=[replace(sample, content=file.content) for sample, file in pairs])
