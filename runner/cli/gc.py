"""`runner gc`."""

from contextlib import closing
from typing import Annotated

import typer

from runner.cli.display import show_json
from runner.cli.flags import AsJson
from runner.options import byte_size


def gc(
    max_size: Annotated[str, typer.Option(metavar="SIZE", help="Shrink the store to this, such as 20GB.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Shrink the store, least recently used first. Running commands are spared."""
    from runner.progress import size_text
    from runner.store import Store
    from runner.store.gc import collect

    limit = byte_size(max_size, "--max-size")
    with closing(Store()) as store:
        done = collect(store, limit, dry_run=dry_run)
    if as_json:
        show_json(vars(done))
        return
    print(
        f"{'Would remove' if dry_run else 'Removed'} {done.removed:,} entries ({size_text(done.freed)}).",
        end=" ",
    )
    print(f"{size_text(done.remaining)} is left in {store.root}, of which {size_text(done.in_use)} is in use.")
