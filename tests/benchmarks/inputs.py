"""Hashing large weights and listing sets, beside reading and hashing the same bytes in one thread. Files are cached."""

import hashlib
import io
import os
import tarfile
import tempfile
import time
import zipfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from runner.sets import open_set
from runner.store import Store
from runner.store.hashing import digest_files
from tests.pictures import picture


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def read_and_hash(path):
    for file in os.scandir(path) if path.is_dir() else [path]:
        with open(file, "rb") as opened:  # noqa: PTH123
            hashlib.file_digest(opened, "sha256")


def report(title, path, work):
    time.sleep(0.1)  # A file that has only just changed is not remembered.
    limit, first, again = seconds(lambda: read_and_hash(path)), seconds(work), seconds(work)
    print(f"{title}: {first:.2f} s, again {again:.2f} s; reading and hashing {limit:.2f} s", flush=True)


def write_sets(folder, side, count):
    picture(0, side).save(encoded := io.BytesIO(), "JPEG", quality=95)
    files = {f"{index:06d}.jpg": encoded.getvalue() + os.urandom(side**2 // 6) for index in range(count)}
    (folder / "folder").mkdir()
    with zipfile.ZipFile(folder / "set.zip", "w") as archive:
        for name, content in files.items():
            (folder / "folder" / name).write_bytes(content)
            archive.writestr(name, content)
    with tarfile.open(folder / "set.tar", "w") as archive:
        archive.add(folder / "folder", "set")
    parquet.write_table(pa.table({"image": list(files.values())}), folder / "set.parquet", row_group_size=1000)
    np.save(folder / "set.npy", np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8))
    return sorted(folder.iterdir())


def main():
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, RUNNER_HOME=home), closing(Store()) as store:
        with tempfile.TemporaryDirectory() as folder:
            shards = [f"{folder}/{index}.safetensors" for index in range(4)]
            for shard in shards:
                Path(shard).write_bytes(os.urandom(1 << 20) * 1000)
            report("4 GB of weights in 4 files", Path(folder), lambda: digest_files(store, shards, memory="", label=""))
        for side, count in ((32, 5_000), (32, 50_000), (512, 10_000)):
            with tempfile.TemporaryDirectory() as folder:
                for path in write_sets(Path(folder), side, count):
                    if side == 32 or path.suffix != ".npy":
                        report(f"{count:,} of {side} px, {path.name}", path, lambda path=path: open_set(store, path))
