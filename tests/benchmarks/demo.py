"""The demo from start to end, with environments and weights in place and nothing cached."""

import tempfile

from tests.benchmarks.timing import RUNNER, timed


def main():
    with tempfile.TemporaryDirectory() as folder:
        timed([*RUNNER, "images", "build"])
        timed([*RUNNER, "assets", "fetch", "--task=demo"])
        print(f"{timed([*RUNNER, 'run', '--task=demo', '--no-cache'], cwd=folder)[0]:.1f} s")
