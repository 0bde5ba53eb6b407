"""The result format of a comparison: what comparison.json holds."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from runner.results import Estimate

Verdict = Literal["better", "worse", "no clear difference", "depends on sample count", "no interval"]
Outcome = Literal["passed", "failed", "undecided"]
Standing = Literal["no worse", "worse", "not shown"]

EXIT_CODES: dict[Outcome | None, int] = {None: 0, "passed": 0, "failed": 1, "undecided": 2}


class ComparedRun(BaseModel):
    label: str
    protocol_hash: str
    samples: int | None
    steps: int | None
    seconds: float | None = Field(description="To generate its samples, with loading the model.")
    metrics: dict[str, Estimate]


class Difference(BaseModel):
    direction: Literal["lower", "higher"]
    base: float
    value: float
    difference: float = Field(description="The run's value less the base's.")
    ci95: tuple[float, float] | None
    extrapolated: float | None = Field(description="The difference of Fréchet distances at unlimited samples.")
    groups: int | None = Field(description="Independent units behind the interval: samples, prompts or places.")
    verdict: Verdict


class Gate(BaseModel):
    margin: float
    outcome: Outcome
    interval: tuple[float, float] | None = Field(None, description="Of the difference, corrected for all gates.")
    detectable: float | None = Field(None, description="The regression that fails this gate four times in five.")
    samples_needed: int | None = None
    message: str


class Contrast(BaseModel):
    """One run against the base."""

    run: str
    paired: bool = Field(description="The two share samples and seeds.")
    metrics: dict[str, Difference]
    gates: dict[str, Gate] = {}


class Loss(BaseModel):
    at_most: float | None = Field(description="The worse end of the 95% interval of the loss; null without a bound.")
    finding: Standing


class FewerSteps(BaseModel):
    run: str
    steps: int
    finding: Standing
    losses: dict[str, Loss]


class FewestSteps(BaseModel):
    """For runs that differ in steps alone."""

    against: str
    against_steps: int
    margins: dict[str, float] = Field(description="The loss that is accepted. Empty: none, in any metric.")
    steps: int | None = Field(description="The fewest that are shown to be no worse; null where none are.")
    runs: list[FewerSteps]
    message: str


class Comparison(BaseModel):
    format: Literal[1] = 1
    runs: list[ComparedRun] = Field(description="The base comes first.")
    varied: dict[str, list[Any]] = Field(description="Each differing field of the protocol, with each run's value.")
    contrasts: list[Contrast]
    gate: Outcome | None = Field(description="The worst outcome of any gate; null without gates.")
    notes: list[str]
    fewest_steps: list[FewestSteps] = []
    # Where it was written to.
    folder: Path | None = Field(None, exclude=True)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.gate]
