"""Pointing to the planner when a run is out of memory."""

import logging
import sys

import torch

_NOTE = (
    "To see what takes the memory and which strategy would fit, call trainer.plan(module, batch, budget='80GB') with "
    "your device's memory in place of fit, or run `fulmen plan --config ...`. Neither allocates the model."
)
#: The allocators of the CPU and of MPS raise a plain RuntimeError, and so do CUDA's libraries.
_SIGNS = ("can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(exception: BaseException) -> bool:
    has_sign = isinstance(exception, RuntimeError) and any(sign in str(exception) for sign in _SIGNS)
    return has_sign or isinstance(exception, torch.OutOfMemoryError | MemoryError)


def note_if_out_of_memory(exception: BaseException) -> None:
    """The exception keeps its type, its message and its traceback."""
    if not is_out_of_memory(exception):
        return
    if sys.version_info < (3, 11):  # Its exceptions have no notes.
        logging.getLogger("fulmen").error("Out of memory. %s", _NOTE)
    elif _NOTE not in getattr(exception, "__notes__", ()):
        exception.add_note(_NOTE)
