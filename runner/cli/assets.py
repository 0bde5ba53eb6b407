"""`runner assets`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from runner.cli.display import show_json, show_table
from runner.cli.flags import AsJson, new_app, with_flags
from runner.options import Fetching, Setup

app = new_app("List, fetch, verify and publish weights and data.")
Names = Annotated[list[str] | None, typer.Argument(help="Asset names or Hub ids.", show_default=False)]
Tasks = Annotated[list[str] | None, typer.Option("--task", metavar="NAME", help="All that this task uses by default.")]


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    from runner.progress import size_text

    if as_json:
        show_json(rows)
        return
    cells = [
        (r["name"], r["state"], size_text(r["bytes"]) if r["bytes"] else "-", r["source"], r["licence"]) for r in rows
    ]
    show_table(["asset", "state", "size", "source", "licence"], cells)


@app.callback(invoke_without_command=True, no_args_is_help=False)
def default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_assets(as_json=as_json)


@app.command("list")
@with_flags(Fetching)
def list_assets(names: Names = None, tasks: Tasks = None, as_json: AsJson = False, **options: Any) -> None:
    """Show each asset's source, licence and state."""
    from runner.assets.commands import manage

    _show(manage("list", names or [], tasks or [], **options), as_json)


@app.command()
@with_flags(Fetching)
def fetch(names: Names = None, tasks: Tasks = None, as_json: AsJson = False, **options: Any) -> None:
    """Download and verify. A damaged asset is fetched again."""
    from runner.assets.commands import manage

    _show(manage("fetch", names or [], tasks or [], **options), as_json)


@app.command()
@with_flags(Fetching)
def verify(names: Names = None, tasks: Tasks = None, as_json: AsJson = False, **options: Any) -> None:
    """Hash every byte again; by default, of all that is on this machine."""
    from runner.assets.commands import manage

    _show(manage("verify", names or [], tasks or [], **options), as_json)


@app.command()
@with_flags(Setup)
def publish(
    checkpoint: Annotated[str, typer.Option(metavar="PATH", help="A FlowSat checkpoint: a file or its folder.")],
    repo_id: Annotated[str, typer.Option(metavar="ORG/NAME", help="The Hub repository, created if need be.")],
    result: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A run of this checkpoint, for the card.")
    ] = None,
    pretrained_sana: Annotated[
        str | None, typer.Option("--pretrained-sana", "--pretrained_sana", metavar="PATH|ID", help="Its base snapshot.")
    ] = None,
    card_out: Annotated[Path, typer.Option(metavar="FILE", help="Where the card is written.")] = Path("MODEL_CARD.md"),
    private: Annotated[bool, typer.Option("--private", help="Keep the repository private.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, hash and write the card; upload nothing.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Check a checkpoint, write its model card, and upload both."""
    from runner import publishing

    options |= {"result": result, "pretrained_sana": pretrained_sana, "card_out": card_out}
    facts = publishing.publish(checkpoint, repo_id, private=private, dry_run=dry_run, **options)
    show_json(facts) if as_json else show_table(
        ["fact", "value"], [(k, "none" if v is None else v) for k, v in facts.items()]
    )
