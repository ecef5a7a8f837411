"""How far a long job has come: a bar on a terminal or in a notebook, and elsewhere a log line now and then."""

import logging
import sys
import time
from datetime import timedelta

from shardwriter.messages import counted

LINE_EVERY_S = 10

_log = logging.getLogger(__name__)


class Progress:
    """Counts finished items. `total` is None where it is not known, and `unit` is one item's name, in the singular."""

    def __init__(self, total: int | None, quiet: bool, unit: str = "image") -> None:
        self._total = total
        self._quiet = quiet
        self._unit = unit
        self._done = 0
        self._started_at = self._logged_at = time.monotonic()
        self._bar = None
        if not quiet and _is_watched():
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit=f" {unit}s", smoothing=0.05)

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._logged_at >= LINE_EVERY_S:
            self._log_line()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._done:
            self._log_line()

    def _log_line(self) -> None:
        self._logged_at = time.monotonic()
        if self._quiet:
            return
        rate = self._done / max(self._logged_at - self._started_at, 1e-6)
        if self._total and self._total >= self._done:
            left = timedelta(seconds=round((self._total - self._done) / rate))
            _log.info(f"{self._done:,}/{counted(self._total, self._unit)}, {rate:,.1f}/s, {left} left")
        else:
            _log.info(f"{counted(self._done, self._unit)}, {rate:,.1f}/s")


def _is_watched() -> bool:
    in_notebook = "ipykernel" in sys.modules
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return in_notebook or on_terminal
