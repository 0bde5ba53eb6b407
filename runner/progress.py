"""Progress and remarks, on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


def say(remark: str) -> None:
    tqdm.write(remark, file=sys.stderr)


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


class Meter:
    """Shows one count at a time, with its rate and the time left. A new label starts a new count."""

    def __init__(self, unit: str = "") -> None:
        self._unit = unit
        self._label: str | None = None
        self._bar: tqdm[Any] | None = None
        self._started = self._printed = 0.0
        self._first = 0

    def show(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        style: dict[str, Any] = {"unit": self._unit or "it", "unit_scale": self._unit == "B"}
        if label != self._label or done < self._first:
            self.close()
            self._label, self._started, self._printed, self._first = label, now, now, done
            if sys.stderr.isatty():
                self._bar = tqdm(desc=label, total=total, initial=done, leave=False, **style)
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif now - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = now
            say(tqdm.format_meter(done, total, now - self._started, 0, label, initial=self._first, **style))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._label = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
