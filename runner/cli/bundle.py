"""`runner bundle`. As for `run`, the flags of `create` depend on the tasks, so those are read first."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from runner.cli.display import show_json, show_table
from runner.cli.flags import AsJson, new_app, with_flags
from runner.cli.run import PASS_ARGUMENTS_ON, respelled
from runner.contract.errors import InputError
from runner.options import Generating, Scoring, Setup, Spreading
from runner.text import printable

if TYPE_CHECKING:
    from runner.bundle.records import Installation
    from runner.catalog.models import Option, Task

app = new_app("Take runs to a machine with no network, in one verifiable file.")
SUMMARY = "Pack all that runs of these tasks need. An option of `run` applies to the tasks that have it."
File = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
Digest = Annotated[str | None, typer.Option(metavar="DIGEST", help="Refuse any bundle but the one with this digest.")]
TaskNames = Annotated[
    list[str] | None, typer.Option("--task", metavar="NAME", help="One of `runner tasks`, or a manifest. Repeat it.")
]


@app.command("create", help=SUMMARY, add_help_option=False, context_settings=PASS_ARGUMENTS_ON)
def choose_tasks(context: typer.Context, task: TaskNames = None) -> None:
    from runner.catalog import load_task
    from runner.running.sweeps import sweepable
    from runner.running.task_options import option_group

    manifests = [load_task(name) for name in task or []]
    groups = [option_group(manifests[0].model_copy(update={"options": _merged_options(manifests)}))] if task else []
    lists = {name for manifest in manifests for name in sweepable(manifest)}
    aliases = {alias: name for manifest in manifests for alias, name in manifest.aliases.items()}
    command = new_app()
    command.command(help=SUMMARY)(with_flags(*groups, Generating, Scoring, Setup, Spreading, lists=lists)(create))
    named = [f"--task={name}" for name in task or []]
    command([*named, *respelled(context.args, aliases)], prog_name="runner bundle create")


def _merged_options(tasks: list["Task"]) -> dict[str, "Option"]:
    """Where tasks differ on an option, its flag takes any text, and each task checks that."""
    merged: dict[str, Option] = {}
    for name, option in (pair for task in tasks for pair in task.options.items()):
        if merged.setdefault(name, option) != option:
            is_switch = option.type == merged[name].type == "bool"
            loose = {"type": "bool", "default": True} if is_switch else {"type": "str", "default": None}
            merged[name] = option.model_copy(update=loose | {"choices": []})
    return merged


def create(
    context: typer.Context,
    file: File,
    task: TaskNames = None,
    own: Annotated[
        list[str] | None, typer.Option("--for", metavar="TASK:OPTION=VALUE", help="An option for one task alone.")
    ] = None,
    platform: Annotated[
        Literal["linux-x86_64", "linux-aarch64", "macos-arm64"], typer.Option(help="The site's platform.")
    ] = "linux-x86_64",
    python_version: Annotated[
        str | None, typer.Option(metavar="X.Y", help="The site's Python. Default: this one's.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    from runner import bundle
    from runner.progress import size_text

    sources = {name: context.get_parameter_source(name) for name in options}
    given = {name: options[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    tasks = _own_options(task or [], own or [])
    made = bundle.create(file, tasks, platform=platform, python_version=python_version, **given)
    if as_json:
        print(made.model_dump_json(indent=2))
        return
    print(printable(f"Wrote {file} ({size_text(made.bytes)}) for {made.target} and --backend {made.backend}."))
    print(f"Carry its digest separately: {made.sha256}")
    print("At the site, check that `sha256sum` prints that digest, then run:")
    print(printable(f"  python{made.target.python} {shlex.quote(f'./{file.name}')} --sha256 {made.sha256}"))


def _own_options(tasks: list[str], settings: list[str]) -> dict[str, dict[str, Any]]:
    chosen: dict[str, dict[str, Any]] = {name: {} for name in tasks}
    for setting in settings:
        head, has_value, value = setting.partition("=")
        task, _, option = head.rpartition(":")
        named = [name for name in tasks if task in (name, Path(name).stem)]
        if not (named and option and has_value):
            raise InputError(f"--for {setting!r} is not TASK:OPTION=VALUE.", "Name a task that --task gives.")
        option = option.lstrip("-").replace("-", "_")
        for own in (chosen[name] for name in named):
            own[option] = [*own.get(option, []), value] if option in ("model", "asset") else value
    return chosen


@app.command()
def verify(file: File, sha256: Digest = None, as_json: AsJson = False) -> None:
    """Check every byte, and list the contents with their licences."""
    from runner import bundle
    from runner.progress import size_text

    found = bundle.verify(file, sha256=sha256)
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    rows = [(i.kind, i.name, "" if i.bytes is None else size_text(i.bytes), i.licence) for i in found.contents]
    show_table(["kind", "name", "size", "licence"], rows)
    print(printable(f"\n{file} is whole: runner {found.runner} for {found.target} and --backend {found.backend}."))
    print(f"Its digest is {found.sha256}" + (", as required." if sha256 else ". Compare it with the one you carried."))


@app.command()
def install(
    file: File,
    sha256: Digest = None,
    backend: Annotated[
        Literal["docker", "local", "apptainer"] | None,
        typer.Option(help="Default: the bundle's. Images serve docker and apptainer alike."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Verify a bundle, then install all of it or nothing."""
    from runner import bundle

    done = bundle.install(file, sha256=sha256, backend=backend)
    print(done.model_dump_json(indent=2)) if as_json else _show_commands(done)


@app.command("list")
def list_bundles(as_json: AsJson = False) -> None:
    """Show the installed bundles, and the commands that they serve."""
    from runner import bundle

    found = bundle.installed()
    if as_json:
        show_json([installation.model_dump(mode="json") for installation in found])
    elif not found:
        print("No bundle is installed.")
    for installation in [] if as_json else found:
        _show_commands(installation)


@app.command()
def remove(digest: Annotated[str, typer.Argument(help="The start of its digest.", show_default=False)]) -> None:
    """Uninstall a bundle, so that `gc` and `images prune` may take what it brought."""
    from runner import bundle

    print(printable(f"Removed {bundle.remove(digest).file}. `runner gc` and `runner images prune` free the rest."))


def _show_commands(installation: "Installation") -> None:
    home = f"RUNNER_HOME={shlex.quote(str(installation.folder.parent.parent))} " if "RUNNER_HOME" in os.environ else ""
    print(printable(f"{installation.file} ({installation.sha256[:12]}) is installed. With no network, you can run:"))
    for command in installation.commands:
        print(printable(f"  {home}{shlex.join(command)}"))
