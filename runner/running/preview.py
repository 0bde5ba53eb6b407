"""What a run would do, without doing it: --dry-run and --export-samples."""

from contextlib import closing
from pathlib import Path
from typing import Any

from runner.catalog import load_task
from runner.contract.errors import InputError
from runner.contract.samples import write_samples
from runner.running.jobs import new_job
from runner.store import Store


def dry_run(task: str, **options: Any) -> dict[str, Any]:
    """Checks the command, and says what it would download, build and need. It asks the Hub only for sizes."""
    if load_task(task).measures:
        from runner.running import self_measured

        return self_measured.dry_run(task, options)
    with closing(Store()) as store:
        job = new_job(store, task, options)
        session = job.session
        job.check_gpu_memory()
        downloads = []
        for name in dict.fromkeys([*job.set_asset_names, *job.asset_names]):
            if not session.assets.is_present(name):
                source = session.assets.known[name]
                size = sum((session.assets.sizes(name) or {}).values()) or None
                downloads.append({"name": name, "source": source.origin, "licence": source.licence, "bytes": size})
        return {
            "task": job.task.name,
            "settings": job.settings,
            "images": job.planned_images,
            "metrics": job.scorer.selection.definitions,
            "backend": session.backend.name,
            "device": session.hardware.name,
            "downloads": downloads,
            "builds": [e.image or e.name for e in job.environments if not session.backend.is_built(e)],
            "gpu_bytes": {"generate": int(job.model_gpu_bytes()), "score": int(job.scorer.gpu_bytes)},
        }


def export_samples(task: str, path: Path, **options: Any) -> int:
    """Write the sample list as JSON Lines, for generating elsewhere. Returns its length."""
    if path.exists():
        raise InputError(f"{path} exists.", "Give --export-samples a new name.")
    with closing(Store()) as store:
        job = new_job(store, task, options, needs_model=False)
        if job.session.setup.offline and job.source.named:
            job.session.assets.require(name for name in job.set_asset_names if name in job.source.named.shards)
        samples = job.samples
    write_samples(path, samples)
    return len(samples)
