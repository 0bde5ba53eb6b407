"""Each series' validation window: the last horizon but one. The last is left for a test."""

from dataclasses import dataclass

import numpy as np

from runner.contract.errors import InputError
from tasks.sequences import Floats, Window
from tasks.sequences.tsf import Series

TIME_COLUMNS = {"none": 0, "gap_only": 1, "gap_elapsed": 2}
SEASONS = {
    "minutely": 1440,
    "10_minutes": 144,
    "half_hourly": 48,
    "hourly": 24,
    "daily": 7,
    "weekly": 52,
    "monthly": 12,
    "quarterly": 4,
    "yearly": 1,
}


@dataclass(frozen=True)
class ForecastWindow(Window):
    start: int
    mean: float
    deviation: float
    mase_scale: float

    def in_raw_units(self, standardised: Floats) -> Floats:
        return standardised * self.deviation + self.mean


def season_of(frequency: str | None) -> int:
    if (season := SEASONS.get(str(frequency).strip().lower())) is None:
        raise InputError(
            f"The data's frequency is {frequency!r}, which gives MASE no season.",
            f"Set it (@frequency in a .tsf file) to one of: {', '.join(SEASONS)}.",
        )
    return season


def long_enough(series: list[Series], history_len: int, horizon: int) -> list[Series]:
    needed = history_len + 3 * horizon
    if not (kept := [one for one in series if len(one.values) >= needed]):
        longest = max((len(one.values) for one in series), default=0)
        raise InputError(
            f"This model needs series of {needed:,} values (history and three horizons); the longest has {longest:,}.",
            "Give the data that the model was trained for.",
        )
    return kept


def mase_scale(prefix: Floats, season: int) -> float:
    """The mean error of repeating the value of one season ago."""
    values, lag = prefix.astype(np.float64), season if len(prefix) > season else 1
    scale = float(np.abs(values[lag:] - values[:-lag]).mean()) if len(values) > 1 else 1.0
    return scale if 1e-12 <= scale < np.inf else 1.0


def forecast_window(series: Series, history_len: int, horizon: int, time_features: str, season: int) -> ForecastWindow:
    start = len(series.values) - 2 * horizon
    prefix = series.values[:start]
    mean, deviation = float(prefix.mean()), float(prefix.std())
    deviation = deviation if 1e-6 <= deviation < np.inf else 1.0
    seen, target = np.split((series.values[start - history_len : start + horizon] - mean) / deviation, [history_len])
    columns = [seen, np.zeros_like(seen), np.arange(history_len, dtype=np.float32)][: 1 + TIME_COLUMNS[time_features]]
    history = np.stack(columns, axis=1)
    return ForecastWindow(
        series.id, series.id, history, target[:, None], start, mean, deviation, mase_scale(prefix, season)
    )
