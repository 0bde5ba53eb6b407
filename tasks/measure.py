"""The stage behind `collect` and `measure`: measurements, one at a time, by a runtime that stays loaded."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol

from runner.contract.measurements import Measurement, MeasureOutputs, MeasureSettings, Outcome, naming
from tasks.frozen import Frozen
from tasks.stage import Stage


class Runtime(Protocol):
    """It may also have `facts`, a dict of what only the stage can tell, such as a library's version."""

    # All whose weights must not change, by name.
    models: Mapping[str, Any]

    def __call__(self, measurement: Measurement) -> Outcome: ...


def run(stage: Stage) -> dict[str, Any]:
    settings = MeasureSettings.model_validate(stage.request.settings)
    runtime: Runtime = stage.keep("runtime", lambda: import_module(settings.runtime).load(stage, settings.options))
    frozen = stage.keep("frozen", lambda: Frozen(runtime.models))
    outcomes = []
    for done, measurement in enumerate(settings.measurements):
        stage.progress("Measuring", done, len(settings.measurements))
        with naming(measurement.label):
            outcomes.append(runtime(measurement))
            # Nothing runs between two measurements, and no outcome leaves before the last check.
            frozen.verify(hash_large=len(outcomes) == len(settings.measurements))
    facts = getattr(runtime, "facts", {})
    return MeasureOutputs(outcomes=outcomes, fingerprints=frozen.fingerprints, facts=facts).model_dump()
