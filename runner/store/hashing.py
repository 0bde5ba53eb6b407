"""File digests, remembered by size, mtime, ctime and inode so that unchanged files are read once."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runner.contract.files import write_whole
from runner.digests import digest_bytes, digest_file, digest_json
from runner.progress import Meter
from runner.store import Store

BYTES_PER_JOB = 32 << 20
# Below this, reading is mostly interpreter work, and threads only fight over the lock.
THREADED_FILE_BYTES = 32 << 10


def digest_files(
    store: Store, paths: Sequence[str], *, memory: str, label: str, rehash: bool = False
) -> list[str | OSError]:
    """Each file's digest, or why it could not be read. `memory` names the group they are remembered in."""
    record = store.hold("digests", digest_json(memory)[:32])
    known = {} if rehash else _recall(record)
    began = time.time_ns()
    answers: dict[str, str | OSError] = {}
    remembered: dict[str, str] = {}
    unknown: dict[str, os.stat_result] = {}
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError as error:
            answers[path] = error
            continue
        if digest := known.get(signature := _signature(status)):
            answers[path] = remembered[signature] = digest
        else:
            unknown[path] = status
    if unknown:
        for path, answer in _hash_all(unknown, label).items():
            answers[path] = answer
            if isinstance(answer, str) and _has_settled(unknown[path], began):
                remembered[_signature(unknown[path])] = answer
        listed = json.dumps(remembered).encode()
        write_whole(record, digest_bytes(listed).encode() + b"\n" + listed)
    return [answers[path] for path in paths]


def digest_one(store: Store, path: Path, *, rehash: bool = False) -> str:
    [answer] = digest_files(store, [str(path)], memory=str(path), label=f"Hashing {path.name}", rehash=rehash)
    if isinstance(answer, OSError):
        raise answer
    return answer


def _signature(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _has_settled(status: os.stat_result, now: int) -> bool:
    """A file changed within the clock's last tick could change again and keep its times."""
    tick = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    return now - status.st_ctime_ns > tick


def _recall(record: Path) -> dict[str, str]:
    try:
        check, _, listed = record.read_bytes().partition(b"\n")
    except OSError:
        return {}
    return dict(json.loads(listed)) if check == digest_bytes(listed).encode() else {}


def _hash_all(files: dict[str, os.stat_result], label: str) -> dict[str, str | OSError]:
    total = sum(status.st_size for status in files.values())
    jobs: list[list[str]] = [[]]
    filled = 0
    for path, status in files.items():
        if filled >= BYTES_PER_JOB:
            jobs.append([])
            filled = 0
        jobs[-1].append(path)
        filled += status.st_size
    answers: dict[str, str | OSError] = {}
    done = 0
    pool = ThreadPoolExecutor(None if total > THREADED_FILE_BYTES * len(files) else 1)
    try:
        with Meter("B") as meter:
            meter.show(label, 0, total)
            for hashed in pool.map(lambda job: {path: _try_digest(path) for path in job}, jobs):
                answers |= hashed
                done += sum(files[path].st_size for path in hashed)
                meter.show(label, done, total)
    finally:
        pool.shutdown(cancel_futures=True)
    return answers


def _try_digest(path: str) -> str | OSError:
    try:
        return digest_file(path)
    except OSError as error:
        return error
