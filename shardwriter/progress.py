"""Progress on standard error: a bar on a terminal, and a plain line now and then in a log."""

import sys
import time
from datetime import timedelta

from shardwriter.summary import printable

LINE_EVERY_S = 10


class Progress:
    def __init__(self, total: int | None, quiet: bool, unit: str = "images") -> None:
        self._unit = unit
        self._total, self._quiet, self._done = total, quiet, 0
        self._started = self._printed = time.monotonic()
        on_terminal = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = None
        if on_terminal and not quiet:
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit=f" {unit}", smoothing=0.05)

    def advance(self) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() - self._printed >= LINE_EVERY_S:
            self._print_line()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._done:
            self._print_line()

    def _print_line(self) -> None:
        self._printed = time.monotonic()
        elapsed = max(self._printed - self._started, 1e-6)
        rate = self._done / elapsed
        line = f"{self._done:,} {self._unit}, {rate:,.1f}/s"
        if self._total and self._total >= self._done:
            left = timedelta(seconds=round((self._total - self._done) / rate))
            line = f"{self._done:,}/{self._total:,} {self._unit}, {rate:,.1f}/s, {left} left"
        say(line, self._quiet)


def say(message: str, quiet: bool) -> None:
    if not quiet:
        print(printable(message), file=sys.stderr, flush=True)
