"""A candidate: what gives each member its clock. It runs in the caller's process, and only its clocks are sent on."""

import inspect
import pkgutil
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.clocks import Named, clock_from_mass, open_densities
from runner.contract.errors import InputError, RunnerError
from runner.contract.measurements import naming
from runner.digests import digest_file, digest_json
from runner.genode.files import Context
from runner.genode.identities import clock_request_id
from runner.genode.rows import CLOCK_FIELDS, Row, same_mass

KINDS = ("deterministic", "stochastic")
EARLIER_STOCHASTIC_KIND = "GICO-sto-policy"
SIGNATURE = "density(context, solver, nfe, *, seed, request_id)"


@dataclass(frozen=True)
class Candidate:
    checkpoint_id: str
    kind: str
    # From a row, its context, the clock seed and the request id to 64 masses.
    density: Callable[[Row, Context, int, str], Any]
    # Earlier GenODE releases read their rows back under the name `student`.
    role: str = "policy"

    @property
    def is_stochastic(self) -> bool:
        return self.kind in ("stochastic", EARLIER_STOCHASTIC_KIND)

    def draw(self, anchor: Row, context: Context, seed: int, replicate: int) -> tuple[Row, list[dict[str, Any]]]:
        """The anchor's partner, still with the anchor's metrics, and its members' clocks."""
        label, clocks = f"The candidate for {anchor.label}", []
        with naming(label):
            for member in range(anchor["ensemble_size"]):
                request_id = clock_request_id(anchor, member, replicate)
                mass = self.density(anchor, context, seed, request_id)
                clock = clock_from_mass(mass, anchor["solver"], anchor["nfe"])
                clocks.append({**clock, "clock_seed": seed, "clock_request_id": request_id})
            masses: list[Any] = [clock["density_mass"] for clock in clocks]
            if not self.is_stochastic and not same_mass(masses, masses[0]):
                raise InputError(
                    "density_mass differs between members, and policy_kind is deterministic.",
                    "Declare the candidate stochastic (--stochastic).",
                )
        fields = {field: value for field, value in anchor.items() if field not in CLOCK_FIELDS} | {
            "schedule_key": self.role,
            "selection_checkpoint_id": self.checkpoint_id,
            f"{self.role}_kind": self.kind,
            "clock_replicate": replicate,
        }
        own: dict[str, Any] = {"sample_clocks": clocks} if self.is_stochastic and len(clocks) > 1 else clocks[0]
        return Row(fields | own, label), clocks


def from_clock(name_or_file: str | Path) -> Candidate:
    densities, path = open_densities(name_or_file), Path(name_or_file).expanduser()
    name = densities.name if isinstance(densities, Named) else _plain_name(path.stem, digest_file(path))
    return Candidate(name, KINDS[0], lambda row, *_: densities.mass(row["solver"], row["nfe"], row["context_id"]))


def from_policy(policy: Any, *, stochastic: bool = False) -> Candidate:
    """GenODE's candidate object, or a function like its `density` method."""
    density = getattr(policy, "density", policy)
    if not callable(density):
        raise InputError("The candidate is not a function, and has no method `density`.", f"Define {SIGNATURE}.")
    role = "student" if hasattr(policy, "student_kind") and not hasattr(policy, "policy_kind") else "policy"
    kind = getattr(policy, f"{role}_kind", KINDS[stochastic])
    if (role == "policy" and kind not in KINDS) or (stochastic and kind == KINDS[0]):
        raise InputError(f"The candidate's policy_kind is {kind!r}.", f"Make it {' or '.join(KINDS[stochastic:])}.")

    def mass(row: Row, context: Context, seed: int, request_id: str) -> Any:
        return _as_users(lambda: density(context.copy(), row["solver"], row["nfe"], seed=seed, request_id=request_id))

    return Candidate(getattr(policy, "checkpoint_id", None) or _name_of(density), str(kind), mass, role)


def import_policy(reference: str) -> Any:
    """`FILE.py:NAME`, or `MODULE:NAME`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"--policy {reference!r} names no object.", "Write it as FILE.py:NAME or MODULE:NAME.")
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return _as_users(lambda: pkgutil.resolve_name(reference))
    if not (path := Path(source).expanduser().absolute()).is_file():
        raise InputError(f"--policy: there is no file {source}.", "Check the path.")
    sys.path.insert(0, str(path.parent))
    if name not in (defined := _as_users(lambda: runpy.run_path(str(path)))):
        raise InputError(f"{source} defines no {name!r}.", f"Define it like {SIGNATURE}.")
    return defined[name]


def _as_users(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RunnerError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if last.filename == __file__ else f" at {last.filename}, line {last.lineno}"
        raise InputError(
            f"Your policy failed{where}: {type(error).__name__}: {error}",
            f"It runs in this process, with this interpreter's packages, and is called as {SIGNATURE}.",
        ) from error


def _name_of(function: Any) -> str:
    source = Path(function.__code__.co_filename) if inspect.isfunction(function) else None
    name = getattr(function, "__name__", type(function).__name__)
    return _plain_name(name, digest_file(source) if source and source.is_file() else digest_json(name))


def _plain_name(name: str, digest: str) -> str:
    words = re.findall(r"[A-Za-z0-9_]+", name)
    return "-".join([*words, digest[:12]])[-80:].lstrip("-")
