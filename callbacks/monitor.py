"""What the callbacks that follow a metric share: when to look at it, and whether its name is wrong."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from fulmen.strategies.common.errors import ConfigurationError, suggest

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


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
        """Reject a name that is still missing although every hook that could log it has had its turn."""
        if not self.trained or (_validates(trainer) and not self.validated):
            return
        for name in self.names:
            if name in trainer.callback_metrics:
                continue
            if self.epoch_ended:
                raise self._error(name, trainer.callback_metrics)
            if name not in trainer.logged_names and all(key != "on_train_epoch_end" for key, _ in _methods(trainer)):
                raise self._error(name, _known_names(trainer))

    def _error(self, name: str, known: Iterable[str]) -> ConfigurationError:
        return ConfigurationError(
            f"{self.owner} needs the metric {name!r}, which is not logged. "
            f"Correct the name, or call `self.log({name!r}, value)`. {suggest(name, known)}"
        )


def _known_names(trainer: Trainer) -> set[str]:
    return {*trainer.logged_names, *trainer.callback_metrics}


def _methods(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """The methods that the user wrote for the module and the callbacks."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        classes = [cls for cls in type(owner).__mro__ if cls.__module__.split(".")[0] not in ("fulmen", "torch")]
        for holder in (owner, *classes):
            for key, value in vars(holder).items():
                function = getattr(value, "__func__", value)
                if inspect.isfunction(function) and function.__module__.split(".")[0] not in ("fulmen", "torch"):
                    yield key, function


def _code_may_log(trainer: Trainer, name: str) -> bool:
    """False only if the source rules `name` out. Any doubt counts as True, so that a valid run is never stopped."""
    suffixes = r"(_step|_epoch)?(/dataloader_idx_\d+)?"
    for _, method in _methods(trainer):
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, TypeError, SyntaxError):
            return True
        if any(re.fullmatch(pattern + suffixes, name, re.DOTALL) for pattern in _logged_patterns(tree)):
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
            yield ".*"
        elif node.attr == "log_dict":
            yield from map(_pattern, call.args[0].keys) if isinstance(call.args[0], ast.Dict) else [".*"]
        elif len(call.args) + len(call.keywords) > 1 or isinstance(call.args[0], ast.Starred):  # Not a logarithm.
            yield _pattern(call.args[0])
    for call in calls.values():
        # A helper that is handed the module can log anything.
        handed = {getattr(arg, "id", "") for arg in (*call.args, *(keyword.value for keyword in call.keywords))}
        if handed & {"self", "pl_module", "module", "model", "trainer"} and getattr(call.func, "id", "") != "super":
            yield ".*"


def _pattern(node: ast.AST | None) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_pattern, node.values))
    return re.escape(str(node.value)) if isinstance(node, ast.Constant) else ".*"
