"""Saving a run as a baseline file, and telling when that file has gone stale."""

from pathlib import Path

from runner.comparison.notes import conditions
from runner.contract.errors import InputError, IntegrityError
from runner.contract.files import write_whole
from runner.results.folder import differences
from runner.results.record import read_record
from runner.text import setting_text


def save_baseline(run: str | Path, file: str | Path, *, update: bool = False) -> Path:
    """Write all that `compare` needs of a run to one file. `update` replaces a baseline, and nothing else."""
    path = Path(file).expanduser()
    content = (read_record(run).as_baseline().model_dump_json(indent=1) + "\n").encode()
    if path.exists():
        if not path.is_file() or b'"baseline_format"' not in (old := path.read_bytes())[:200]:
            raise InputError(f"{path} exists, and is not a baseline.", "Give a new file name.")
        if old != content and not update:
            raise InputError(f"{path} holds another baseline.", "Pass --update to replace it.")
    write_whole(path, content)
    return path


def check_baseline(run: str | Path, file: str | Path) -> None:
    """Refuse a baseline that was measured under another protocol, lock or device than the run."""
    saved, current = [
        {"protocol": evaluation.protocol} | conditions(evaluation, "lock")
        for evaluation in (read_record(file).evaluation, read_record(run).evaluation)
    ]
    if lines := [
        f"\n  {setting_text(name)}: {setting_text(old)} there and {setting_text(new)} now"
        for name, old, new in differences(saved, current)
    ]:
        raise IntegrityError(
            f"The baseline {file} is stale:{''.join(lines)}", "Measure the base again, and save it with --update."
        )
