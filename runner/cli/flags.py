"""Turning the option groups of `runner.options` into flags."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from runner.options import flag_name, flag_of

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def with_flags(
    *groups: Any, defaults: Mapping[str, Any] | None = None, lists: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command the groups' flags. They arrive in its `**options`; those in `lists` as unchecked text."""

    def extend(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            (_list_parameter if f.name in lists else _parameter)(
                f.name, f.type, (defaults or {}).get(f.name, f.default)
            )
            for group in groups
            for f in fields(group)
        ]

        # A new function, since `run` is extended once for each task that it is asked for.
        @wraps(command)
        def extended(**arguments: Any) -> None:
            command(**arguments)

        extended.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        extended.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return extended

    return extend


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    flag, spelling = flag_of(annotation), flag_name(name)
    option = typer.Option(
        f"{spelling}/--no-{spelling[2:]}" if default is True else spelling,
        help=flag.help,
        metavar=flag.metavar,
        envvar=flag.variable,
        show_default=default not in (None, "") and default is not False,
    )
    typed = Annotated[annotation.__origin__, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=typed)


def _list_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    """Values are separated by commas. A model's path may hold one, so that flag is repeated instead."""
    flag, kind = flag_of(annotation), annotation.__origin__
    typed: Any
    if name == "model":
        option = typer.Option(flag_name(name), help=f"{flag.help} Repeat it to compare several.", metavar=flag.metavar)
        typed, default = Annotated[list[str] | None, option], None if default is None else [default]
    else:
        choices = [
            choice for part in (kind, *get_args(kind)) if get_origin(part) is Literal for choice in get_args(part)
        ]
        metavar = f"{flag.metavar or '|'.join(choices)}[,...]"
        option = typer.Option(flag_name(name), help=flag.help, metavar=metavar, show_default=default is not None)
        typed, default = Annotated[str | None, option], None if default is None else str(default)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=typed)
