"""The command line: a file for each command, which parses, calls the library and prints.

Commands import the library inside their functions, which keeps `runner --help` quick.
"""

import io
import signal
import sys
from typing import Annotated

import typer

from runner.cli import (
    assets,
    baseline,
    bundle,
    clock,
    collect,
    compare,
    doctor,
    gc,
    images,
    listing,
    measure,
    report,
    run,
    score,
)
from runner.cli.flags import new_app
from runner.contract.errors import InputError, ResourceError, RunnerError
from runner.text import printable

INTERRUPTED = 130

app = new_app("Evaluate generative models in pinned, isolated environments.")
app.command("run", add_help_option=False, context_settings=run.PASS_ARGUMENTS_ON)(run.choose_task)
app.command("score")(score.score)
app.command("compare")(compare.compare)
app.command("baseline")(baseline.baseline)
app.command("report")(report.report)
app.command("collect")(collect.collect)
app.command("measure")(measure.measure)
app.command("clock")(clock.clock)
app.command("tasks")(listing.tasks)
app.command("metrics")(listing.metrics)
app.add_typer(assets.app, name="assets")
app.add_typer(images.app, name="images")
app.add_typer(bundle.app, name="bundle")
app.command("doctor")(doctor.doctor)
app.command("gc")(gc.gc)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(metadata.version("runner"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal that cannot show a prompt still gets the table.
    # CI systems and closing terminals stop a job with these; it must clean up as for Ctrl-C.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    try:
        app(prog_name="runner")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except RunnerError as error:
        _fail(error)
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        _fail(InputError(f"{error.filename}: {error.strerror}.", "Check the path and its permissions."))
    except OSError as error:
        _fail(ResourceError(f"{error}.", "Check the disk, then run the same command again; finished work is kept."))


def _fail(error: RunnerError) -> None:
    print(printable(f"Error: {error.cause}\n{error.remedy}"), file=sys.stderr)
    sys.exit(error.exit_code)
