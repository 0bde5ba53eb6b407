"""The report callback: replay each anchor, measure the candidate on its noise, and emit the pairs."""

import copy
from typing import Any

from runner.contract.errors import InputError
from runner.contract.measurements import naming
from runner.genode.bench import Bench, Trial
from runner.genode.candidates import Candidate, from_policy
from runner.genode.configs import ReportConfig
from runner.genode.files import entry_for, read_contexts, read_object, write_json
from runner.genode.identities import measurement_identity
from runner.genode.panel import by_slot
from runner.genode.rows import Row, check_row, read_rows
from runner.options import Setup


class Anchored(Bench):
    """A bench with the anchors of a report's config, and their cases."""

    def __init__(self, config: ReportConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        rows, cases = read_rows(config.rows), read_object(config.cases)
        for row in rows:
            if row.get("split") != "validation":
                raise InputError(f"{row.label}: split is {row.get('split')!r}.", "A report takes only validation rows.")
        self.config, self.anchors = config, [row for row in rows if row.is_anchor]
        if not self.anchors:
            raise InputError(f"{config.rows}: no row has the schedule_key uniform.", "Collect the anchors first.")
        self.cases = []
        for anchor in self.anchors:
            check_row(anchor)
            with naming(anchor.label):
                self.cases.append(entry_for(cases, measurement_identity(anchor), "measurement_identity", config.cases))
            self.prepare(anchor, self.cases[-1], "")
        by_slot(Row(anchor | {"clock_replicate": 0}, anchor.label) for anchor in self.anchors)  # Refuses repeats.


class Evaluator(Anchored):
    def __init__(self, config: ReportConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.contexts = read_contexts(config.contexts)
        for anchor in self.anchors:
            with naming(anchor.label):
                entry_for(self.contexts, anchor["context_id"], "context_id", config.contexts)

    def __call__(self, policy: Any) -> list[dict[str, Any]]:
        candidate = from_policy(policy)
        return [copy.deepcopy(dict(row)) for row in self.evaluate(candidate, self.draw(candidate))]

    def replicates(self, candidate: Candidate) -> int:
        return self.config.clock_replicates if candidate.is_stochastic else 1

    def draw(self, candidate: Candidate) -> list[dict[str, Any]]:
        """The items of GenODE's request.json: by anchor, then by replicate."""
        items = []
        for anchor, case in zip(self.anchors, self.cases, strict=True):
            context = self.contexts[anchor["context_id"]]
            for replicate in range(self.replicates(candidate)):
                row, clocks = candidate.draw(anchor, context, self.config.clock_seed, replicate)
                pair = {"anchor": anchor, candidate.role: row}
                items.append(pair | {"clocks": clocks, "context": context.tolist(), "case": case})
        return items

    def evaluate(self, candidate: Candidate, items: list[dict[str, Any]]) -> list[Row]:
        name, count = self.claim("checkpoint_id", candidate.checkpoint_id), self.replicates(candidate)
        request = {"runtime": self.runtime.config, "output": str(self.output / name), "requests": items}
        write_json(self.output / name / "request.json", request)
        replays, trials = [], []
        for index, item in enumerate(items):
            anchor, case, context = item["anchor"], item["case"], self.contexts[item["anchor"]["context_id"]]
            if index % count == 0:
                replays.append(Trial(self.prepare(anchor, case, f"{name}/anchor-{index}"), context, anchor["metrics"]))
            folder, grids = f"{name}/{candidate.role}-{index}", [clock["time_grid"] for clock in item["clocks"]]
            trials.append(Trial(self.prepare(item[candidate.role], case, folder, grids), context))
        replayed, rows = self.run(replays), []
        for index, (item, outcome) in enumerate(zip(items, self.run(trials), strict=True)):
            anchor, partner = item["anchor"], item[candidate.role]
            rerun = {"metrics": replayed[index // count].metrics, "clock_replicate": index % count}
            rows += [Row(anchor | rerun, anchor.label), Row(partner | {"metrics": outcome.metrics}, partner.label)]
        write_json(self.output / name / "measurements.json", rows)
        return rows
