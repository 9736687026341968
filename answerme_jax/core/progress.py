"""Progress bars and log messages on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _DelayedProgressBar(tqdm):
    """`tqdm.write` draws a bar in spite of its `delay`, and `close` then fails to erase it."""

    delay: float

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.delay and self.format_dict["elapsed"] < self.delay:
            return False
        self.delay = 0  # `close` erases only a bar that was last updated after its delay.
        return super().display(msg, pos)


def show_progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a `tqdm` bar that appears after one second, and takes `tqdm`'s `options`.

    A log file or a pipe keeps every update, so there the bar is written every 30 seconds.
    """
    is_terminal = sys.stderr.isatty()
    return _DelayedProgressBar(
        items,
        delay=1 if is_terminal else 30,
        mininterval=0.1 if is_terminal else 30,
        maxinterval=30,
        leave=False,
        **options,
    )


def log_message(message: str) -> None:
    """Writes one line to standard error without corrupting an active progress bar."""
    tqdm.write(f"answerme: {message}", file=sys.stderr)
