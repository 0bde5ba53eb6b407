"""Probabilistic forecasts of Monash series: the whole horizon is one state."""

from functools import partial

import numpy as np

from runner.contract.errors import InputError
from tasks.sequences import Floats
from tasks.sequences.batched import evaluate
from tasks.sequences.files import text_files
from tasks.sequences.forecast_windows import ForecastWindow, forecast_window, long_enough, season_of
from tasks.sequences.metrics import forecast_metrics
from tasks.sequences.problem import Problem, Sampler
from tasks.sequences.replay import Replay
from tasks.sequences.tsf import read_tsf


class Forecasts(Problem[ForecastWindow]):
    def read(self) -> None:
        backbone = self.backbone
        if backbone.state_dim != backbone.horizon:
            raise InputError(
                f"The model has a state_dim of {backbone.state_dim} for a horizon of {backbone.horizon}.",
                "A forecast has one value a step. Is this a molecule's model?",
            )
        self._time_features = self.options.get("time_feature_mode") or backbone.time_feature_mode or "none"
        if backbone.time_feature_mode not in (None, self._time_features):
            raise InputError(
                f"time_feature_mode is {self._time_features}, and the model takes {backbone.time_feature_mode}.",
                "Correct the runtime file.",
            )
        (name, lines), *others = text_files(self.data, ".tsf")
        if others:
            raise InputError(f"The data holds several .tsf files: {name}, {others[0][0]}.", "Give --data one of them.")
        frequency, series = read_tsf(name, lines)
        self._season = season_of(self.options.get("frequency") or frequency)
        self._series = long_enough(series, backbone.history_len, backbone.horizon)
        self.count = len(self._series)
        self.resolved = {"history": backbone.history_len, "horizon": backbone.horizon, "season": self._season}
        if short := len(series) - self.count:
            self.warnings.append(
                f"{short:,} series are shorter than the history and three horizons, and were left out."
            )

    def window(self, index: int) -> ForecastWindow:
        sizes = self.backbone.history_len, self.backbone.horizon
        return forecast_window(self._series[index], *sizes, self._time_features, self._season)

    def generate(self, windows: list[ForecastWindow], seeds: list[list[int]], sample: Sampler) -> Floats:
        ensembles = sample(np.stack([window.history for window in windows]), seeds)
        return np.stack([window.in_raw_units(ensemble) for window, ensemble in zip(windows, ensembles, strict=True)])

    def score(self, window: ForecastWindow, ensemble: Floats) -> dict[str, float]:
        return forecast_metrics(ensemble, window.in_raw_units(window.target[:, 0]), window.mase_scale)


run = partial(evaluate, Forecasts)
load = partial(Replay, Forecasts)
