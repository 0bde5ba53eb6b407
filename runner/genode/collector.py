"""The collection callback: from a planned request and its template to a measured row."""

import copy
from collections.abc import Mapping
from typing import Any

from runner.contract.errors import InputError, IntegrityError
from runner.contract.measurements import naming
from runner.genode.bench import Bench, Trial
from runner.genode.configs import CollectorConfig
from runner.genode.files import SEE_DOCS, Fields, Text, checked, entry_for, read_contexts, read_object
from runner.genode.rows import Row, check_row
from runner.options import Setup

NOT_IN_ROWS = ("density_identity", "request_id")
REBUILD = "Build the templates from this plan."


class PlannedRequest(Fields):
    request_id: Text
    sample_seeds: list[int]
    sample_count: int


class Collector(Bench):
    def __init__(self, config: CollectorConfig, setup: Setup, *, trust_contexts: bool = True) -> None:
        super().__init__(config, setup)
        self.config = config
        self._templates, self._cases = read_object(config.templates), read_object(config.cases)
        self._contexts = read_contexts(config.contexts) if trust_contexts else None

    def __call__(self, request: Mapping[str, Any]) -> dict[str, Any]:
        row, trial = self.accept(request)
        return dict(row.measured(*self.run([trial])))

    def accept(self, request: Mapping[str, Any]) -> tuple[Row, Trial]:
        """The request's row, still without metrics, and the work that will give them."""
        label = f"Request {request.get('request_id')}"
        name, config = checked(PlannedRequest, request, label).request_id, self.config
        with naming(label):
            template = entry_for(self._templates, name, "request_id", config.templates)
            case = entry_for(self._cases, name, "request_id", config.cases)
            row = Row(copy.deepcopy(_merged(template, request)), label)
        check_row(row, measured=False)
        with naming(label):
            if row["ensemble_size"] != request["sample_count"]:
                raise IntegrityError(f"ensemble_size is {row['ensemble_size']}, which is not sample_count.", REBUILD)
            if "sample_block" in row and (row["sample_block"] or {}).get("seeds") != request["sample_seeds"]:
                raise IntegrityError("sample_block.seeds are not its sample_seeds.", REBUILD)
            stored = self._contexts
            context = entry_for(stored, row["context_id"], "context_id", config.contexts) if stored else None
        measurement = self.prepare(row, case, name)
        self.claim("request_id", name)
        return row, Trial(measurement, context)


def _merged(template: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(template, dict):
        raise InputError("Its template is not a JSON object.", SEE_DOCS)
    if "metrics" in template:
        raise InputError("Its template holds metrics.", "Remove them: they are what is measured.")
    planned = {field: value for field, value in request.items() if field not in NOT_IN_ROWS}
    for field, value in planned.items():
        if template.get(field, value) != value:
            raise IntegrityError(f"Its template contradicts it in {field}.", REBUILD)
    return template | planned | {"collection_request_id": request["request_id"]}
