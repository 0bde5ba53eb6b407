"""One sentence that gives a result's numbers with the protocol behind them, ready to quote."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from runner.contract.errors import InputError
from runner.text import interval_text, number, one_line, setting_text

if TYPE_CHECKING:
    from runner.results import Evaluation

# The hash covers every setting; these are the ones that a reader asks for.
STATED_SETTINGS = ("steps", "guidance", "size", "scheduler", "solver", "ensemble", "dtype")
LEFT_TO_THE_MODEL = (None, "auto", "default")
DIGITS = 12


def statement_of(evaluation: "Evaluation", metrics: Sequence[str]) -> str:
    if lacking := [name for name in metrics if name not in evaluation.metrics]:
        raise InputError(f"This result has no {', '.join(lacking)}.", f"Choose from: {', '.join(evaluation.metrics)}.")
    names = list(metrics or evaluation.metrics)
    if not names:
        return ""
    values = _joined([_value(evaluation, name) for name in names])
    tool = f"runner {evaluation.provenance.get('runner', '')}".strip()
    measured = f"measured by {tool} under protocol {evaluation.protocol_hash[:DIGITS]}"
    return one_line("; ".join([f"{values} on {_sets(evaluation)}, {measured}", *_caveats(evaluation, names)]) + ".")


def _value(evaluation: "Evaluation", name: str) -> str:
    metric, settings = evaluation.metrics[name], _settings_of(evaluation, name)
    facts = [f"95% interval {interval_text(metric.ci95)}"] if metric.ci95 else []
    facts.append(metric.summary)
    if "fid_protocol" in settings:
        facts.append(f"{settings['fid_protocol']} preprocessing")
    if "subset_size" in settings:
        facts.append(f"subsets of {settings['subset_size']:,}")
    return f"{name} {number(metric.value)} ({'; '.join(facts)})"


def _sets(evaluation: "Evaluation") -> str:
    counts, protocol = evaluation.counts, evaluation.protocol
    said = "a statistics file" if counts.scored is None else f"{counts.scored:,} samples"
    if sampler := protocol.get("sampler"):
        settings = [*_models(evaluation.subject), *_sampling(sampler, protocol.get("samples", {}))]
        said += f" of the task {evaluation.task}" + f" ({', '.join(settings)})" * bool(settings)
    if reference := protocol.get("reference"):
        if own := reference.get("generated_with"):
            origin = "the same model at " + ", ".join(f"{name} {value}" for name, value in own.items())
        else:
            origin = f"set {str(reference.get('digest'))[:DIGITS]}"
        size = "reference data" if counts.reference is None else f"{counts.reference:,} reference images"
        said += f" against {size} ({origin})"
    return said


def _models(subject: dict[str, Any]) -> Iterator[str]:
    """By source where that names the content, and else by digest."""
    for role, asset in subject.items():
        if role != "images" and isinstance(asset, dict):
            is_known = asset.get("standing") in ("pinned", "locked")
            yield f"{role} {asset.get('source') if is_known else str(asset.get('digest'))[:DIGITS]}"


def _sampling(sampler: dict[str, Any], samples: dict[str, Any]) -> Iterator[str]:
    for name in STATED_SETTINGS:
        if sampler.get(name) not in LEFT_TO_THE_MODEL and not isinstance(sampler[name], dict):
            yield f"{name} {setting_text(sampler[name])}"
    if isinstance(grid := sampler.get("clock") or sampler.get("time_grid"), list):
        from runner.clocks import names_of

        yield f"clock {next(iter(names_of(grid)), 'from a file')}"
    if "seed" in samples:
        yield f"seed {samples['seed']}"
    if samples.get("seeds_per_prompt", 1) > 1:
        yield f"{samples['seeds_per_prompt']} seeds a prompt"


def _caveats(evaluation: "Evaluation", names: list[str]) -> Iterator[str]:
    if few := [name for name in names if not evaluation.metrics[name].comparable]:
        yield f"too few samples to compare {_joined(few)} with published values"
    assets = evaluation.provenance.get("assets", {})
    supplied = [
        name
        for name in names
        if not evaluation.metrics[name].is_users_own
        and any(
            assets.get(a, {}).get("standing") == "supplied" for a in _settings_of(evaluation, name).get("weights", ())
        )
    ]
    if supplied:
        yield f"{_joined(supplied)} ran on weights that are not known to be the published ones"
    if "unknown" in (evaluation.subject.get("protocol"), (evaluation.protocol.get("reference") or {}).get("protocol")):
        yield "a statistics file was of unknown protocol"
    if dropped := len(evaluation.counts.dropped):
        yield f"{dropped:,} left out"


def _settings_of(evaluation: "Evaluation", metric: str) -> dict[str, Any]:
    settings = evaluation.protocol.get("metrics", {}).get(metric)
    return settings if isinstance(settings, dict) else {}


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
