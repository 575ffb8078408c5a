"""Stopping a hook or a step just before it changes a file, so that the trial can be repeated without it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, wraps
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

#: Python's audit events that change the disk, and which of their arguments are paths that change.
_CHANGES = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink", "shutil.copyfile"), (1,)),
    "os.rename": (0, 1),
}
#: Imports, compilers and downloads fill their caches at the first use, and must not be stopped halfway.
_CACHING = (
    *("importlib", "_frozen_importlib", "triton", "numba", "huggingface_hub"),
    *("torch._inductor", "torch._dynamo.convert_frame", "torch.utils.cpp_extension", "torch.hub"),
)
#: Functions that open their file in compiled code, which raises no such event, and the argument that names it.
_SAVERS = {("torch.serialization", "save"): "f", ("safetensors.torch", "save_file"): "filename"}
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_running = threading.local()


class WouldWrite(BaseException):
    """No `except Exception` of the hook's may catch it."""

    def __init__(self, hook: tuple[int, str], path: Path) -> None:
        self.hook = hook
        self.path = path


@dataclass
class _Guard:
    hook: tuple[int, str]
    allowed: list[Path]
    #: A process that a hook forks inherits the guard, and may outlive the check.
    process: int = field(default_factory=os.getpid)

    def check(self, target: Any) -> None:
        if not isinstance(target, str | bytes | os.PathLike) or os.getpid() != self.process:
            return
        path = Path(os.path.abspath(os.fsdecode(target)))
        if not (path.parts[1:2] == ("dev",) or any(map(path.is_relative_to, self.allowed)) or _is_caching()):
            raise WouldWrite(self.hook, path)

    def on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and (name := _SAVERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))):
            self.check(frame.f_locals.get(name))


def _is_caching() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = takewhile(lambda frame: frame.f_code.co_name != "call_with_guard", frames)
    return any(str(frame.f_globals.get("__name__")).startswith(_CACHING) for frame in inside)


def guarded(function: Callable[..., Any], hook: tuple[int, str], allowed: Iterable[Path]) -> Callable[..., Any]:
    """`function`, but it raises WouldWrite in place of changing a file outside the `allowed` folders."""
    _listen()
    guard = _Guard(hook, list(allowed))

    @wraps(function)
    def call_with_guard(*args: Any, **kwargs: Any) -> Any:
        outer, is_profiled = getattr(_running, "guard", None), sys.getprofile() is not None
        _running.guard = guard
        if not is_profiled:
            sys.setprofile(guard.on_call)
        try:
            return function(*args, **kwargs)
        finally:
            if not is_profiled:
                sys.setprofile(None)
            _running.guard = outer

    return call_with_guard


@cache
def _listen() -> None:
    """Python cannot remove an audit hook. Outside a guarded call this one returns at once."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _CHANGES or (guard := getattr(_running, "guard", None)) is None:
        return
    if event == "open" and not arguments[2] & _WRITING_FLAGS:
        return
    if not (event == "os.mkdir" and os.path.isdir(arguments[0])):
        for index in _CHANGES[event]:
            guard.check(arguments[index])
