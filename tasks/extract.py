"""One shard of the score stage: it leaves its rows in the cache, and measures nothing."""

from typing import Any

from runner.contract.stages import ScoreSettings
from tasks.extraction.one_pass import OnePass
from tasks.stage import Stage


def run(stage: Stage) -> dict[str, Any]:
    OnePass.of(stage, ScoreSettings.model_validate(stage.request.settings)).extract()
    return {}
