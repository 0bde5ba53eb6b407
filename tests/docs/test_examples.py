"""Every command and Python block in the documentation runs, or says what it needs and parses."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.core import TyperCommand
from typer.testing import CliRunner

import runner
from runner.cli import app
from tests.command import ROOT
from tests.comparison.runs import make_run, normal
from tests.docs.pages import PAGES, Example, examples_in, mentions_in, runner_calls

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# .ci/run does this before any test, and tests/test_demo.py installs the wheel.
INSTALLING = re.compile(
    r"(python3 -m venv \.venv|\.venv/bin/pip install [^&#]*?|\.venv/bin/pytest[^&#]*?) *(&& *|#.*|$)"
)
MODEL = """
import numpy

def generate(samples, context):
    draws = [numpy.random.default_rng(sample.seed).random((2, 32, 32, 3)) for sample in samples]
    return [image + (noise - image) / (context.options["steps"] or 20) for image, noise in draws]
"""
IMAGES = 20


@pytest.fixture
def parse(monkeypatch):
    """The real command line, which stops short of the work."""
    invoke = TyperCommand.invoke
    # `run` first reads the task, and then builds the command that has that task's flags.
    monkeypatch.setattr(
        TyperCommand, "invoke", lambda command, context: context.allow_extra_args and invoke(command, context)
    )
    return lambda arguments: CliRunner().invoke(app, arguments)


def test_the_parser_refuses_a_wrong_command_flag_or_value(parse):
    assert parse(["run", "--task", "sana", "--lora", "x"]).exit_code == 0
    for line in ("scroe a", "score", "run --task demo --lora x", "score a --decode x", "run --task demo --samples x"):
        assert parse(line.split()).exit_code == 2, line


def test_a_mark_holds_for_its_command_or_for_the_rest_of_its_block(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "```sh\na  # why; needs: a GPU\nb \\\n  --flag\n# needs: data\nc\n```\n```sh\nd\n```\n"
    )
    assert [(found.text[0], found.is_marked) for found in examples_in(page)] == [
        ("a", True), ("b", False), ("c", True), ("d", False)]  # fmt: skip


@each_page
def test_every_example_parses(page, parse):
    for example in examples_in(page):
        if example.kind == "python":
            compile(example.text, page.name, "exec")
        # A user's manifest exists only where the examples are run.
        for arguments in runner_calls(example.text) if example.kind == "shell" and ".toml" not in example.text else ():
            assert (parsed := parse(arguments)).exit_code == 0, f"{example.text}\n{parsed.output}{parsed.exception}"
    for mention in mentions_in(page):
        # After each flag comes a value for it, in case the sentence gives none.
        words = [word.strip("[]") for word in mention.replace("--task NAME", "--task demo").split()[1:]]
        assert (
            parsed := parse([*words, "x", "--help"] if words[-1][0] == "-" else [*words, "--help"])
        ).exit_code == 0, f"{mention}\n{parsed.output}"


def write_inputs(folder):
    """What the examples take for granted."""
    for seed, name in enumerate(("generated", "real")):
        (folder / name).mkdir()
        for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (IMAGES, 32, 32, 3), np.uint8)):
            Image.fromarray(pixels).save(folder / name / f"{index:05d}.png")
    (folder / "finished").mkdir()
    for line in (ROOT / "manifests/builtin_prompts.tsv").read_text().splitlines()[1:]:
        (folder / "finished" / f"{line.split()[0]}.png").symlink_to(folder / "generated/00000.png")
    for name in ("prompts.csv", "my.csv"):
        (folder / name).write_text("prompt\n" + "".join(f"{index} red foxes\n" for index in range(IMAGES)))
    for name in ("model.py", "my_model.py"):
        (folder / name).write_text(MODEL)
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/runner").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.docs.cheaply "$@"\n'
    )
    (folder / ".venv/bin/runner").chmod(0o755)


def write_compared_runs(folder, arguments):
    """Those that no earlier example of the page has made."""
    for position, name in enumerate(arguments):
        if name.startswith("runs/") and not (folder / name).exists():
            steps = 20 // position if "steps" in arguments else 20
            make_run(folder / name, model="a", sampler={"steps": steps}, clip=30 + normal(0))
        elif name == "baseline.json" and not (folder / name).exists():
            runner.save_baseline(make_run(folder / "base", clip=30 + normal(0)), folder / name)


def to_run(page) -> list[Example]:
    return [example for example in examples_in(page) if not example.is_marked]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(to_run, PAGES)), ids=lambda page: page.name)
def test_every_example_without_a_mark_runs(page, tmp_path, scorer_assets):
    write_inputs(tmp_path)
    variables = os.environ | {
        "PATH": f"{tmp_path / '.venv/bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "RUNNER_BACKEND": "local",
        "DOCS_ASSETS": json.dumps([option.removeprefix("--asset=") for option in scorer_assets]),
    }
    for example in to_run(page):
        if example.kind not in ("shell", "python"):
            (tmp_path / example.kind).write_text(example.text)
            continue
        command, source = (
            (INSTALLING.sub("", example.text), "") if example.kind == "shell" else ("runner -", example.text)
        )
        for arguments in runner_calls(command):
            assert not {"gc", "prune"} & set(arguments), "It would empty the tester's own store: mark it."
            if arguments[0] == "compare":
                write_compared_runs(tmp_path, arguments)
        done = subprocess.run(
            ["bash", "-ec", command], input=source, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, (
            f"Make it run, or mark it `# needs: ...`:\n{example.text}\n{done.stdout}{done.stderr}"
        )
