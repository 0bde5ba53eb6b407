"""`runner clock`."""

from typing import Annotated

import typer

from runner.cli.display import show_json, show_table
from runner.cli.flags import AsJson

BAR_WIDTH = 40


def clock(
    name: Annotated[str | None, typer.Argument(help="A named clock or a density file. Left out: list names.")] = None,
    nfe: Annotated[int | None, typer.Option(metavar="N", help="Network calls for one sample.")] = None,
    solver: Annotated[str, typer.Option(metavar="NAME", help="heun and midpoint_rk2 make two calls a step.")] = "euler",
    as_json: AsJson = False,
) -> None:
    """Show where a clock puts the solver's steps."""
    from itertools import pairwise

    from runner.clocks import load_clock
    from runner.clocks.density import density_identity
    from runner.clocks.reference import NAMES
    from runner.clocks.solvers import canonical_solver
    from runner.contract.errors import InputError

    if name is None:
        show_json(NAMES) if as_json else print("\n".join(NAMES))
        return
    if nfe is None:
        raise InputError("A clock's grid depends on the number of network calls.", "Add --nfe N.")
    found = load_clock(name, nfe, solver)
    if as_json:
        identity = density_identity(found["density_mass"])
        show_json(
            {"clock": name, "solver": canonical_solver(solver), "nfe": nfe, **found, "density_identity": identity}
        )
        return
    rows = (
        (step, f"{start:.6f}", f"{stop:.6f}", "#" * max(1, round(BAR_WIDTH * (stop - start))))
        for step, (start, stop) in enumerate(pairwise(found["time_grid"]), 1)
    )
    show_table(["step", "from", "to", "length"], rows)
