"""`runner images`: the environments, as images or as local virtual environments."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runner.cli.display import show_rows
from runner.cli.flags import AsJson, new_app, with_flags
from runner.options import Building, take

if TYPE_CHECKING:
    from runner.backends.base import Backend
    from runner.backends.environments import Environment

app = new_app("List, build and prune the environments that stages run in.")


@contextmanager
def _opened(names: list[str] | None, given: dict[str, Any]) -> Iterator[tuple["Backend", list["Environment"]]]:
    from runner.backends import choose_backend
    from runner.backends.environments import environment_names, load_environment
    from runner.store import Store

    options = take(Building, given)
    environments = [load_environment(name, options.torch_backend) for name in names or environment_names()]
    with closing(Store()) as store:
        yield choose_backend(store, options), environments


def _show(backend: "Backend", environments: list["Environment"], as_json: bool) -> None:
    rows = [
        {
            "environment": e.name,
            "backend": backend.name,
            "built": backend.is_built(e),
            "identity": backend.identity(e),
        }
        for e in environments
    ]
    show_rows(rows, as_json)


@app.callback(invoke_without_command=True, no_args_is_help=False)
def default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_images(as_json=as_json)


@app.command("list")
@with_flags(Building)
def list_images(as_json: AsJson = False, **options: Any) -> None:
    """Show which environments are built."""
    with _opened(None, options) as (backend, environments):
        _show(backend, environments, as_json)


@app.command()
@with_flags(Building)
def build(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all.", show_default=False)] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Build environments now, rather than on first use."""
    with _opened(names, options) as (backend, environments):
        for environment in environments:
            backend.build(environment)
        _show(backend, environments, as_json)


@app.command()
@with_flags(Building)
def prune(**options: Any) -> None:
    """Remove the environments of other versions, and those built for models' requirements. Bundles' stay."""
    from runner.backends.environments import Environment
    from runner.bundle.records import installed

    with _opened(None, options) as (backend, environments):
        # The store itself keeps what bundles put there.
        images = [image for bundle in installed() for image in bundle.images] if backend.name == "docker" else []
        removed = backend.prune([*environments, *(Environment("bundled", image=image) for image in images)])
        print(f"Removed: {', '.join(removed) or 'nothing'}")
