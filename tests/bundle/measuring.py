"""A command's time and peak memory, and the two speeds that bound a bundle's."""

import hashlib
import os
import subprocess
import tempfile
import time


def measured(label, command, file, **options):
    """Prints the figures, and returns the command's output and the peak memory of its largest process."""
    if file.exists():
        forget(file)
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, **options)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        assert process.returncode == 0, command
        size, peak = file.stat().st_size, usage.ru_maxrss * 1024
        print(f"{label}: {size / 1e9:.2f} GB in {seconds:.1f} s ({size / 1e6 / seconds:.0f} MB/s),", end=" ")
        print(f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak / 1e6:.0f} MB of memory", flush=True)
        output.seek(0)
        return output.read(), peak


def forget(file):
    """Drop it from the page cache, so that it is read from the disk."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def show_bounds(folder, blocks=2000):
    block, file, digest = os.urandom(1 << 20), folder / "bounds", hashlib.sha256()

    def write():
        with file.open("wb") as opened:
            opened.writelines(block for _ in range(blocks))
        forget(file)

    def read():
        with file.open("rb") as opened:
            while opened.read(len(block)):
                pass

    def sha256():
        for _ in range(blocks):
            digest.update(block)

    for step in (write, read, sha256):
        started = time.perf_counter()
        step()
        print(f"{step.__name__}: {blocks * len(block) / 1e6 / (time.perf_counter() - started):.0f} MB/s")
    file.unlink()
