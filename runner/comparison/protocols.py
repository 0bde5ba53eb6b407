"""Whether runs may be compared: their protocols must agree, except in what the experiment declares."""

from collections.abc import Iterator, Sequence
from typing import Any

from runner.catalog import unknown
from runner.clocks import names_of
from runner.contract.errors import IntegrityError
from runner.results.folder import differences
from runner.results.record import Record, flattened
from runner.text import setting_text

GRIDS = ("sampler.clock", "sampler.time_grid")
# Options whose fields are not simply `sampler.NAME` or `samples.NAME`.
FIELDS_OF = {
    "clock": GRIDS,
    "model": ("sampler.generator", "sampler.scheduler", "sampler.instruction"),
    "size": ("sampler.size", "decoding.reference.fit"),
    "reference_steps": ("reference.generated_with.steps",),
    "samples": ("samples.count", "samples.prompts", "samples.ids"),
    "prompts": ("samples.prompts",),
}
USUAL_OPTIONS = ("steps", "guidance", "dtype", "scheduler", "solver", "seed", "lora")
# A protocol has these only where one of its metrics reads them.
READ_BY_SOME = ("reference", "decoding.reference", "samples.prompts")


def varied_fields(records: Sequence[Record], vary: Sequence[str]) -> dict[str, list[Any]]:
    """The fields that differ, with each run's value. Any that `vary` does not declare is refused."""
    names = [name.replace("-", "_") for name in vary]
    _check_names(records, names)
    base, varied = records[0], {}
    for other in records[1:]:
        changes = list(protocol_differences(base, other))
        if undeclared := [change for change in changes if not _is_declared(change, names, changes)]:
            raise _refusal(base, other, undeclared)
        for name, _, _ in changes:
            varied[name] = [_shown(name, _value_at(record.evaluation.protocol, name)) for record in records]
    # Another number of steps of the same clock is no other clock.
    return {name: values for name, values in varied.items() if any(value != values[0] for value in values)}


def protocol_differences(base: Record, other: Record) -> Iterator[tuple[str, Any, Any]]:
    """As far as they bear on the metrics that both have."""
    one_sided = base.evaluation.metrics.keys() ^ other.evaluation.metrics.keys()
    unused = {*READ_BY_SOME, *(f"metrics.{name}" for name in one_sided)} if one_sided else set()
    for name, ours, theirs in differences(base.evaluation.protocol, other.evaluation.protocol):
        if not (name in unused and None in (ours, theirs)):
            yield name, ours, theirs


def _check_names(records: Sequence[Record], names: Sequence[str]) -> None:
    fields = {field for record in records for field in flattened(record.evaluation.protocol)}
    known = {*FIELDS_OF, *USUAL_OPTIONS, "sampler", *(role for record in records for role in record.evaluation.subject)}
    for name in names:
        if name not in known and not any(_covers(name, field) for field in fields):
            raise unknown("field to --vary", name, known | set(map(_option_for, fields)) - fields)


def _covers(name: str, field: str) -> bool:
    parts = FIELDS_OF.get(name, (name, f"sampler.{name}", f"samples.{name}"))
    return any(field == part or field.startswith(f"{part}.") for part in parts)


def _is_declared(change: tuple[str, Any, Any], names: Sequence[str], changes: Sequence[tuple[str, Any, Any]]) -> bool:
    field, ours, theirs = change
    if any(_covers(name, field) for name in names):
        return True
    # The rest follow from another field, which is judged itself.
    changed = {name for name, _, _ in changes}
    if field in GRIDS and isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs):
        our_names, their_names = names_of(ours), names_of(theirs)
        is_same_clock = bool(set(our_names) & set(their_names)) or not (our_names or their_names)
        return is_same_clock and not changed.isdisjoint({"sampler.steps", "sampler.solver"})
    if field == "sampler.solver" and None in (ours, theirs):
        return not changed.isdisjoint(GRIDS)
    return field.endswith(".subset_size") and "samples.count" in changed


def _shown(field: str, value: Any) -> Any:
    return next(iter(names_of(value)), value) if field in GRIDS and isinstance(value, list) else value


def _value_at(protocol: Any, field: str) -> Any:
    for key in field.split("."):
        protocol = protocol.get(key) if isinstance(protocol, dict) else None
    return protocol


def _option_for(field: str) -> str:
    """What --vary calls a field."""
    section, _, rest = field.partition(".")
    if section == "sampler" and field not in GRIDS:
        return rest.partition(".")[0] or section
    named = [name for name in ("prompts", *FIELDS_OF) if field in FIELDS_OF[name]]
    return named[0] if named else rest if section == "samples" else field


def _refusal(base: Record, other: Record, changes: Sequence[tuple[str, Any, Any]]) -> IntegrityError:
    lines = [
        f"\n  {setting_text(name)}: {setting_text(_shown(name, ours))} and {setting_text(_shown(name, theirs))}"
        for name, ours, theirs in changes
    ]
    remedy = "Measure both with the same settings."
    if all(name.partition(".")[0] in ("sampler", "samples") for name, _, _ in changes):
        options = ",".join(dict.fromkeys(_option_for(name) for name, _, _ in changes))
        remedy += f" Or, if that change is the experiment, declare it: --vary {setting_text(options)}"
    return IntegrityError(f"{base.label} and {other.label} have different protocols:{''.join(lines)}", remedy)
