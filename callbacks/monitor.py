"""What the callbacks that follow a metric share: when to look at it, whether its name is wrong, and storing scores."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.user_code import is_user_code

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: What logging may append to a metric's name.
_SUFFIXES = r"(_step|_epoch)?(/dataloader_idx_\d+)?"
_ANY_NAME = ".*"
#: The usual names of the objects through which a function can log.
_LOGGING_OBJECTS = {"self", "pl_module", "module", "model", "trainer"}
_MAX_SCORE_TENSORS = 16


def acts_at_epoch_end(trainer: Trainer, choice: bool | None) -> bool:
    """Whether a callback acts when a training epoch ends, rather than when a validation pass does."""
    if not _validates(trainer):
        return True
    if choice is not None:
        return choice
    return trainer.check_val_every_n_epoch == 1 and trainer.val_check_interval == 1


def _validates(trainer: Trainer) -> bool:
    return trainer.enable_validation and sum(trainer.num_val_batches) > 0


class NameCheck:
    """Tells, during one fit, a metric that will never be logged from one that has not been logged yet."""

    def __init__(self, owner: str = "", names: Iterable[str] = ()) -> None:
        self.owner = owner
        self.names = list(names)
        #: What has happened in this fit, and so has had its chance to log. The owner sets the last two.
        self.trained = self.validated = self.epoch_ended = False

    def after_first_batch(self, trainer: Trainer) -> None:
        """Reject a near miss that no `log` call in the user's code can produce. All ranks must call this."""
        self.trained = True
        if not self.names:
            return
        trainer.sync_metrics()
        known = _known_names(trainer)
        for name in self.names:
            if name not in known and get_close_matches(name, known) and not _code_may_log(trainer, name):
                raise self._error(name, known)

    def when_needed(self, trainer: Trainer) -> None:
        """Reject a name that is still missing although every hook that could log it has run."""
        if not self.trained or (_validates(trainer) and not self.validated):
            return
        for name in self.names:
            if name in trainer.callback_metrics:
                continue
            if self.epoch_ended:
                raise self._error(name, trainer.callback_metrics)
            may_log_at_epoch_end = any(hook == "on_train_epoch_end" for hook, _ in _user_methods(trainer))
            if name not in trainer.logged_names and not may_log_at_epoch_end:
                raise self._error(name, _known_names(trainer))

    def _error(self, name: str, known: Iterable[str]) -> ConfigurationError:
        return ConfigurationError(
            f"{self.owner} needs the metric {name!r}, which is not logged. "
            f"Correct the name, or call `self.log({name!r}, value)`. {suggest(name, known)}"
        )


def _known_names(trainer: Trainer) -> set[str]:
    return {*trainer.logged_names, *trainer.callback_metrics}


def _user_methods(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """What the user wrote for the module and the callbacks, with static methods and functions set on an instance."""
    for instance in (trainer.lightning_module, *trainer.callbacks):
        for holder in (instance, *filter(is_user_code, type(instance).__mro__)):
            for name, value in vars(holder).items():
                function = getattr(value, "__func__", value)
                if inspect.isfunction(function) and is_user_code(function):
                    yield name, function


def _code_may_log(trainer: Trainer, name: str) -> bool:
    """False only if the source rules `name` out. Any doubt counts as True, so that a valid run is never stopped."""
    for _, method in _user_methods(trainer):
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, TypeError, SyntaxError):
            return True
        if _passes_on_a_logging_object(tree):
            return True
        if any(re.fullmatch(pattern + _SUFFIXES, name, re.DOTALL) for pattern in _logged_patterns(tree)):
            return True
    return False


def _passes_on_a_logging_object(tree: ast.AST) -> bool:
    """A helper that is given the module or the Trainer can log anything."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) != "super":
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if any(isinstance(argument, ast.Name) and argument.id in _LOGGING_OBJECTS for argument in arguments):
                return True
    return False


def _logged_patterns(tree: ast.AST) -> Iterator[str]:
    """A regular expression for each name that the code may log."""
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute) or node.attr not in ("log", "log_dict", "callback_metrics"):
            continue
        call = calls.get(node)
        if call is None or not call.args:
            yield _ANY_NAME
        elif node.attr == "log_dict" and isinstance(call.args[0], ast.Dict):
            yield from map(_pattern, call.args[0].keys)
        elif node.attr == "log_dict" or isinstance(call.args[0], ast.Starred):
            yield _ANY_NAME
        elif len(call.args) + len(call.keywords) > 1:  # With one argument, `log` is a logarithm.
            yield _pattern(call.args[0])


def _pattern(node: ast.AST | None) -> str:
    """A regular expression for the strings that an expression can give."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_pattern, node.values))
    return re.escape(str(node.value)) if isinstance(node, ast.Constant) else _ANY_NAME


def stored_scores(scores: dict[str, Tensor]) -> dict[str, Any]:
    """Each tensor is an entry of its own in a checkpoint's archive, so a long ranking is stored as numbers."""
    return scores if len(scores) <= _MAX_SCORE_TENSORS else {path: score.item() for path, score in scores.items()}


def loaded_scores(scores: dict[str, Any]) -> dict[str, Tensor]:
    return {path: score if isinstance(score, Tensor) else _exact_tensor(score) for path, score in scores.items()}


def _exact_tensor(number: float) -> Tensor:
    """In the default type, unless that would round it."""
    tensor = torch.tensor(number)
    return tensor if tensor.item() == number else torch.tensor(number, dtype=torch.float64)
