"""The command line, as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED_FILES = ROOT.parent / "shared" / "files"


class Command:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"PYTHONPATH": str(ROOT)}

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [os.environ.get("RUNNER_HOST_PYTHON", sys.executable), "-m", "runner", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.variables | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments, expect=0, **variables):
        process = self.start(*arguments, **variables)
        out, errors = process.communicate()
        assert process.returncode == expect, f"exit {process.returncode}\n{out}\n{errors}"
        assert "Traceback" not in errors, errors
        return subprocess.CompletedProcess(arguments, expect, out, errors)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


def rows_of(folder):
    return [json.loads(line) for line in (Path(folder) / "samples.jsonl").read_text().splitlines()]


def values_of(result):
    return {name: metric["value"] for name, metric in result["metrics"].items()}
