"""What a job asks of Slurm: our options, and defaults that fit the partition's nodes."""

import math
import re
import shutil
import subprocess
from dataclasses import dataclass

from runner.contract.errors import InputError, ResourceError
from runner.options import Setup, Spreading, byte_size

DEFAULT_CPUS = 8
DEFAULT_MEBIBYTES = 32 << 10
# A shard is one process whose log and signals we must be able to count on.
RESERVED = ("job-name", "output", "error", "open-mode", "signal", "array", "nodes", "ntasks", "wrap", "wait", "time")
TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


@dataclass(frozen=True)
class Needs:
    minutes: int
    has_gpu: bool
    # sbatch's long options, without the dashes.
    options: dict[str, str | bool]


def minutes_of(text: str) -> int:
    """sbatch's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if match := TIME.fullmatch(text.strip()):
        days, *rest = (int(part or 0) for part in match.groups())
        hours, minutes, seconds = rest if match[1] or match[4] else (0, *rest[:2])
        if total := math.ceil((days * 24 + hours) * 60 + minutes + seconds / 60):
            return total
    raise InputError(f"--slurm-time {text!r} is not a time limit.", "Give minutes, HH:MM:SS or D-HH:MM:SS.")


def needs_of(setup: Setup, spreading: Spreading) -> Needs:
    minutes, options = minutes_of(spreading.slurm_time), _given_options(spreading)
    cpus, mebibytes, offers_gpus = _smallest_node(str(options.get("partition", "")))
    asks_for_gpu = any(name.startswith("gpus") for name in options) or "gpu" in str(options.get("gres"))
    has_gpu = setup.device == "cuda" or (setup.device == "auto" and (offers_gpus or asks_for_gpu))
    if has_gpu and not asks_for_gpu:
        options["gres"] = ",".join(filter(None, ["gpu:1", str(options.get("gres", ""))]))
    if not any(name.startswith("cpus") for name in options):
        options["cpus-per-task"] = str(min(DEFAULT_CPUS, cpus))
    if setup.memory:
        options["mem"] = f"{math.ceil(byte_size(setup.memory, '--memory') / 2**20)}M"
    elif not any(name == "mem" or name.startswith("mem-per") for name in options):
        share = min(int(options.get("cpus-per-task", DEFAULT_CPUS)) / cpus, 1)
        options["mem"] = f"{max(min(DEFAULT_MEBIBYTES, int(mebibytes * share)), 1)}M"
    return Needs(minutes, has_gpu, options)


def _given_options(spreading: Spreading) -> dict[str, str | bool]:
    named = {"partition": spreading.slurm_partition, "account": spreading.slurm_account}
    options: dict[str, str | bool] = {}
    for text in [*(spreading.slurm_option or []), *(f"{name}={value}" for name, value in named.items() if value)]:
        name, _, value = text.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        is_count = value.isdecimal() or name != "cpus-per-task"
        if not re.fullmatch(r"[a-z][a-z-]+", name) or not value.isprintable() or not is_count:
            raise InputError(f"{text!r} is not an option of sbatch.", "Write it as --slurm-option constraint=h100.")
        if name in RESERVED:
            raise InputError(f"The runner sets sbatch's --{name} itself.", "See --shards and --slurm-time.")
        options[name] = value or True
    return options


def _smallest_node(partition: str) -> tuple[int, int, bool]:
    """CPUs, mebibytes, and whether it has GPUs. Where some of the partition's nodes do, only those count."""
    listed = slurm("sinfo", "--noheader", "--all", "--exact", "--format=%P %c %m %G")
    rows = [line.split() for line in listed.splitlines()]
    nodes = [row for row in rows if (row[0].rstrip("*") in partition.split(",") if partition else "*" in row[0])]
    if not nodes:
        raise InputError(
            f"Slurm has no {f'partition {partition!r}' if partition else 'default partition'}.",
            f"Choose a --slurm-partition from: {', '.join(sorted({row[0].rstrip('*') for row in rows}))}.",
        )
    with_gpus = [row for row in nodes if "gpu" in row[3]]
    cpus, mebibytes = min((int(row[1].rstrip("+")), int(row[2].rstrip("+"))) for row in with_gpus or nodes)
    return cpus, mebibytes, bool(with_gpus)


def slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise ResourceError(f"Slurm's {command[0]} is not on the path.", "Run this on a cluster's login node.")
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        raise ResourceError(
            f"{command[0]} failed: {done.stderr.strip()}", "Check the cluster; the same command resumes."
        )
    return done.stdout
