"""`runner` for the documentation's examples: the real program, with stand-in weights and few samples.

`python -m tests.docs.cheaply ARGUMENTS` is the command; `python -m tests.docs.cheaply -` runs standard input as Python.
"""

import json
import os
import sys

import runner
from runner.options import flag_name


def savings(command, task, is_read_later=False):
    """Options that apply where the example gives none of that name. tests/test_demo.py runs the demo in full."""
    if command == "score":
        return {"asset": json.loads(os.environ["DOCS_ASSETS"])}
    if command != "run":
        return {}
    cheapest = "clip" if is_read_later else "examples/sharpness.py"
    metrics = "ssim" if task == "demo" else None if task.endswith(".toml") else cheapest
    return savings("score", task) | {"samples": 3, "model": "model.py", "metrics": metrics}


def with_savings(arguments):
    task = arguments[arguments.index("--task") + 1] if "--task" in arguments else ""
    given = [*arguments, *["--model"] * ("--images" in arguments)]
    for name, value in savings(arguments[0], task, "--output" in arguments).items():
        if value and flag_name(name) not in given:
            arguments += [f"{flag_name(name)}={one}" for one in (value if isinstance(value, list) else [value])]
    return arguments


def run_python(source):
    run, score = runner.run, runner.score
    # Examples in Python read the task's own metrics.
    runner.run = lambda task, **options: run(task, **savings("run", task) | {"metrics": None} | options)
    runner.score = lambda *sets, **options: score(*sets, **savings("score", "") | options)
    exec(source, {"runner": runner})


if __name__ == "__main__":
    if sys.argv[1:] == ["-"]:
        run_python(sys.stdin.read())
    else:
        from runner.cli import main

        sys.argv[1:] = with_savings(sys.argv[1:])
        main()
