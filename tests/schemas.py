"""Write the JSON Schemas in docs/schemas: `python -m tests.schemas`."""

import json

from pydantic import TypeAdapter

from runner.contract.messages import Progress, Request, Result
from runner.contract.samples import Sample
from runner.contract.stages import GenerateOutputs, GenerateSettings
from runner.results import Evaluation
from runner.results.comparison import Comparison
from runner.results.record import Baseline
from tests.command import ROOT

FOLDER = ROOT / "docs" / "schemas"
MODELS = {
    "request": Request,
    "result": Result,
    "progress": Progress,
    "sample": Sample,
    "generate-settings": GenerateSettings,
    "generate-outputs": GenerateOutputs,
    "metrics": Evaluation,
    "comparison": Comparison,
    "baseline": Baseline,
}


def schemas():
    return {name: TypeAdapter(model).json_schema(mode="serialization") for name, model in MODELS.items()}


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, schema in schemas().items():
        (FOLDER / f"{name}.json").write_text(json.dumps(schema, indent=1) + "\n")
