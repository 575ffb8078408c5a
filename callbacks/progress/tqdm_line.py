"""One tqdm bar that also suits a log file."""

from __future__ import annotations

import math
import os
import re
import threading
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm
from tqdm.utils import disp_len

SECONDS_PER_LINE = 10.0
_USUAL_FORMAT = "{l_bar}{bar}{r_bar}"
_RIGHT_OF_BAR = "| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
_LINE_FORMAT = "{desc}: {n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
#: tqdm cuts off the end of a line, where the metrics are. So ever more of the rest makes room for them.
_SHORTER_FORMATS = (
    _LINE_FORMAT,
    "{desc}: {n}/{total_fmt} [{elapsed}<{remaining}{postfix}]",
    "{desc}: {n}/{total_fmt} [{remaining} left{metrics}]",
    "{n}/{total_fmt} <{remaining}",
)
_SHORTEST_BAR = 5
#: The letters to which each word in the metrics' names may be cut.
_WORD_LENGTHS = (8, 6, 5, 4, 3)


class Tqdm(tqdm):
    """A live bar in a terminal or a notebook. In a file or a pipe it writes an occasional plain line."""

    monitor_interval = 0  # Otherwise tqdm starts a thread, which makes forking a loader's workers unsafe.
    _lock = threading.RLock()  # tqdm's own is a semaphore, which a killed process would leave behind.

    #: The seconds that the whole fit has taken and has left, to show in place of this bar's.
    run_times: tuple[float, float | None] | None = None
    #: The terminal's width, and the format that it took. Going back to a longer one would make the line flicker.
    _fitted: tuple[int | None, int] = (None, 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._next_line = time.monotonic() + SECONDS_PER_LINE
        if kwargs.get("dynamic_ncols") and _reports_no_size(kwargs.get("file")):
            kwargs |= {"dynamic_ncols": False, "ncols": 120, "nrows": 24}  # tqdm would draw nothing.
        super().__init__(*args, **kwargs)

    def __str__(self) -> str:
        settings = self.format_dict
        width, bar_format = settings["ncols"], settings["bar_format"] or _USUAL_FORMAT
        if not width or bar_format != _USUAL_FORMAT:
            return self._line(bar_format, width)
        formats = (bar_format, *_SHORTER_FORMATS)
        level = self._fitted[1] if self._fitted[0] == width else 0
        while level + 1 < len(formats):
            if disp_len(self._line(formats[level].replace("{bar}", " " * _SHORTEST_BAR), None)) <= width:
                break
            level += 1
        self._fitted = width, level
        line = self._line(formats[level], width)
        return line if level + 1 < len(formats) else line + _packed(self._metrics(), width - disp_len(line))

    def _metrics(self) -> str:
        """Each begins with a comma. The loggers' version is none of them."""
        return re.sub(r"^, v_num=[^,]*", "", f", {self.postfix}" if self.postfix else "")

    def _line(self, bar_format: str, width: int | None) -> str:
        settings: dict[str, Any] = {**self.format_dict, "ncols": width}
        if "{desc}: " in bar_format:
            settings["prefix"] = self.desc.removesuffix(": ")
        settings["metrics"] = self._metrics()
        if self.run_times is not None:
            taken, left = ("?" if seconds is None else self.format_interval(seconds) for seconds in self.run_times)
            bar_format = bar_format.replace("{r_bar}", _RIGHT_OF_BAR)
            bar_format = bar_format.replace("{elapsed}", taken).replace("{remaining}", left)
        return self.format_meter(**{**settings, "bar_format": bar_format})

    def draw(self) -> None:
        """Like `refresh`, but a file gets a line however recent the last one is."""
        self._next_line = 0.0
        self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if is_live(self.fp):
            return super().display(msg, pos)
        if msg is None and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + SECONDS_PER_LINE
            print(self._line(_LINE_FORMAT, None), file=self.fp, flush=True)
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self.disable and is_live(self.fp):
            super().clear(nolock)

    def close(self) -> None:
        if not getattr(self, "disable", True) and not is_live(self.fp):
            self.leave = False  # tqdm would end a line that it has not begun.
        super().close()


def _packed(metrics: str, width: int) -> str:
    """With shorter names, as long as those differ. Then the last metrics give way to their count: no value is cut."""
    entries = [entry.partition("=") for entry in metrics.split(", ")[1:]]
    texts = [f" {''.join(entry)}" for entry in entries]
    for letters in _WORD_LENGTHS:
        names = [re.sub(rf"([^\W\d_]{{{letters}}})[^\W\d_]+", r"\1", name) for name, _, _ in entries]
        if disp_len("".join(texts)) <= width or len(set(names)) < len(names):
            break
        texts = [f" {name}{sign}{value}" for name, (_, sign, value) in zip(names, entries, strict=True)]
    for count in range(len(texts), -1, -1):
        text = "".join(texts[:count]) + (f" +{len(texts) - count}" if count < len(texts) else "")
        if disp_len(text) <= width:
            return text
    return ""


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
