"""One tqdm bar that also suits a log file."""

from __future__ import annotations

import math
import os
import threading
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm

SECONDS_PER_LINE = 10.0
_LINE_FORMAT = "{desc}: {n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Tqdm(tqdm):
    """A live bar in a terminal or a notebook. In a file or a pipe it writes an occasional plain line."""

    monitor_interval = 0  # Otherwise tqdm starts a thread, which makes forking a loader's workers unsafe.
    _lock = threading.RLock()  # tqdm's own is a semaphore, which a killed process would leave behind.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._next_line = time.monotonic() + SECONDS_PER_LINE
        if kwargs.get("dynamic_ncols") and _reports_no_size(kwargs.get("file")):
            kwargs |= {"dynamic_ncols": False, "ncols": 120, "nrows": 24}  # tqdm would draw nothing.
        super().__init__(*args, **kwargs)

    def draw(self) -> None:
        """Like `refresh`, but a file gets a line however recent the last one is."""
        self._next_line = 0.0
        self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if is_live(self.fp):
            return super().display(msg, pos)
        if msg is None and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + SECONDS_PER_LINE
            settings: dict[str, Any] = {**self.format_dict, "bar_format": _LINE_FORMAT, "ncols": None}
            settings["prefix"] = self.desc.removesuffix(": ")
            print(self.format_meter(**settings), file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self.disable and is_live(self.fp):
            super().clear(nolock)

    def close(self) -> None:
        if not getattr(self, "disable", True) and not is_live(self.fp):
            self.leave = False  # tqdm would end a line that it has not begun.
        super().close()


def is_live(file: Any) -> bool:
    """Whether what is written to `file` can be redrawn."""
    file = getattr(file, "_wrapped", file)  # tqdm wraps the file that it is given.
    if type(file).__module__.startswith(("ipykernel", "google.colab")):
        return True
    with suppress(ValueError, AttributeError):  # It is closed, or no real file.
        return bool(file.isatty())
    return False


def _reports_no_size(file: Any) -> bool:
    """As terminals do in some containers."""
    with suppress(OSError, ValueError, AttributeError):
        return not all(os.get_terminal_size(file.fileno()))
    return False


def convert_inf(total: float | None) -> int | None:
    """A number of batches as tqdm and Rich take it: None if it is not known."""
    return int(total) if total is not None and math.isfinite(total) else None
