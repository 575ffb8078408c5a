"""Mistakes in a module or a callback that would otherwise be ignored, found before the first step."""

from __future__ import annotations

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Callback
from fulmen.checks.hyperparameters import unstorable_hyperparameters
from fulmen.checks.signatures import STAGE_HOOKS, hook_names
from fulmen.datamodule import DataModule
from fulmen.hooks import DataHooks, ModuleHooks
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import accepts, names_in, overrides
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_KEEP_OUTPUTS = "Collect the step's outputs in an attribute, and use them in"
#: Hooks that some version of Lightning calls and Fulmen does not, and what to use instead.
_ABSENT_HOOKS = {
    "training_epoch_end": f"{_KEEP_OUTPUTS} on_train_epoch_end.",
    "validation_epoch_end": f"{_KEEP_OUTPUTS} on_validation_epoch_end.",
    "test_epoch_end": f"{_KEEP_OUTPUTS} on_test_epoch_end.",
    "training_step_end": "Move its code into training_step or on_train_batch_end.",
    "validation_step_end": "Move its code into validation_step or on_validation_batch_end.",
    "test_step_end": "Move its code into test_step or on_test_batch_end.",
    "on_epoch_start": "Use on_train_epoch_start.",
    "on_epoch_end": "Use on_train_epoch_end.",
    "on_batch_start": "Use on_train_batch_start.",
    "on_batch_end": "Use on_train_batch_end.",
    "on_init_start": "Use setup.",
    "on_init_end": "Use setup.",
    "on_pretrain_routine_start": "Use on_fit_start.",
    "on_pretrain_routine_end": "Use on_fit_start.",
    "on_keyboard_interrupt": "Use a callback's on_exception.",
    "configure_sharded_model": "Use configure_model.",
    "get_progress_bar_dict": "Override get_metrics in a TQDMProgressBar.",
    "tbptt_split_batch": "Split the batch in training_step, under manual optimization.",
}
_BY_HAND = "Remove it. For several optimizers, set self.automatic_optimization = False and use self.optimizers()."
_ABSENT_ARGUMENTS = {
    "optimizer_idx": _BY_HAND,
    "opt_idx": _BY_HAND,
    "hiddens": "Keep the hidden state in an attribute.",
    "dataloader_iter": "Take (self, batch, batch_idx), and let the loader group what one step needs.",
}
_REQUIRED = {"fit": ["training_step", "configure_optimizers"], "validate": ["validation_step"], "test": ["test_step"]}
#: The most arguments that each step gets.
_STEP_ARGUMENTS = {"training_step": 2, "validation_step": 3, "test_step": 3, "predict_step": 3}
_SYNONYMS = {"training": "train", "val": "validation", "valid": "validation", "validate": "validation"}
_SYNONYMS |= {"testing": "test", "prediction": "predict", "begin": "start", "loader": "dataloader"}
#: How alike two names must be, by difflib's ratio, for one to pass as a slip for the other.
_NEAR = 0.92


def check_hooks(trainer: Trainer) -> None:
    """Refuse hooks that are misspelt, outdated or missing, and settings that manual optimization would ignore."""
    module, entry = trainer.lightning_module, trainer.state.fn
    owners: list[tuple[Any, type]] = [(module, ModuleHooks), *((callback, Callback) for callback in trainer.callbacks)]
    if trainer.datamodule is not None:
        owners.append((trainer.datamodule, DataModule))
    for owner, base in owners:
        _check_names(owner, base, entry, [other for other, _ in owners])
        _check_signatures(owner, base)
    for name in _REQUIRED.get(str(entry), []):
        if not overrides(module, name, ModuleHooks):
            helpers = [own for _, own, _ in _own_methods(module) if not hasattr(ModuleHooks, own)]
            near = get_close_matches(name, helpers, 1, 0.8)
            remedy = f"Is {near[0]!r} meant to be it?" if near else "Add it."
            raise ConfigurationError(f"{entry} needs {name}, which {type(module).__name__} does not define. {remedy}")
    if entry == "fit" and not module.automatic_optimization:
        if trainer.gradient_clip_val:
            raise ConfigurationError("Manual optimization ignores gradient_clip_val. Call self.clip_gradients instead.")
        if trainer.accumulate_grad_batches != 1:
            raise ConfigurationError(
                "Manual optimization ignores accumulate_grad_batches. Step every nth batch instead."
            )


def check_stored_state(trainer: Trainer) -> None:
    """Say now what a checkpoint will not be able to hold."""
    keys = Counter(callback.state_key for callback in trainer.callbacks if overrides(callback, "state_dict", Callback))
    for key, count in keys.items():
        if count > 1:
            raise ConfigurationError(
                f"{count} callbacks would save their state as {key!r}. Give each its own state_key."
            )
    for owner in (trainer.lightning_module, trainer.datamodule):
        if trainer.state.fn == "fit" and owner is not None and (left_out := unstorable_hyperparameters(owner)):
            rank_zero_warn(
                f"Checkpoints will not hold the hyperparameters {left_out}, since loading them would run code. Pass "
                f"them to load_from_checkpoint, and silence this with save_hyperparameters(ignore={sorted(left_out)})."
            )


def _check_names(owner: Any, base: type, entry: str | None, everyone: list[Any]) -> None:
    """Find the methods that seem meant as hooks, and that nothing calls. An alias of a real hook is none of them."""
    missing = [name for name in hook_names(base) if not overrides(owner, name, base)]
    in_place = [getattr(type(owner), name) for name in hook_names(base)]
    for cls, name, function in _own_methods(owner):
        if name.startswith("_") or hasattr(base, name) or hasattr(DataHooks, name) or function in in_place:
            continue
        if name in _ABSENT_HOOKS:
            meant, remedy = name, _ABSENT_HOOKS[name]
        elif (near := _resembled_hook(name, missing)) and _could_be(getattr(owner, name), base, near):
            meant, remedy = near, f"Did you mean {near!r}? If it is a helper, begin its name with an underscore."
        else:
            continue
        if not _is_used(name, function, everyone):
            message = f"{type(owner).__name__}.{name} is not a hook, and nothing calls it. {remedy}"
            # A mixin may have been written for another framework, and be beyond the user's reach.
            if issubclass(cls, base) and _matters_to(meant, entry):
                raise ConfigurationError(message)
            rank_zero_warn(message)


def _could_be(method: Any, base: type, hook: str) -> bool:
    """Whether `method` takes what `hook` gets. Almost any could take a step's arguments, so their names count."""
    if not callable(method) or not _fits(method, base, hook):
        return False
    return hook not in _STEP_ARGUMENTS or any("batch" in name for name in inspect.signature(method).parameters)


def _check_signatures(owner: Any, base: type) -> None:
    for name in hook_names(base):
        if not overrides(owner, name, base):
            continue
        hook = getattr(owner, name)
        parameters = inspect.signature(hook).parameters
        # Even with a default, these would be given another argument, or never the one that they stand for.
        outdated = [each for each in parameters if each in _ABSENT_ARGUMENTS]
        if outdated and name in (*_STEP_ARGUMENTS, "optimizer_step"):
            old = outdated[0]
            raise ConfigurationError(f"{name} takes {old!r}, which Fulmen does not pass. {_ABSENT_ARGUMENTS[old]}")
        if not _fits(hook, base, name):
            expected = list(inspect.signature(getattr(base, name)).parameters)
            expected = ["self", "batch", "batch_idx"] if name in _STEP_ARGUMENTS else expected
            raise ConfigurationError(
                f"{type(owner).__name__}.{name} takes ({', '.join(['self', *parameters])}), which may be its form in "
                f"Lightning 1.x. Use ({', '.join(expected)})."
            )


def _fits(function: Any, base: type, hook: str) -> bool:
    """Whether `function` can take the arguments that `hook` gets."""
    if hook in _STEP_ARGUMENTS:
        return any(accepts(function, count + 1) for count in range(_STEP_ARGUMENTS[hook]))
    parameters = list(inspect.signature(getattr(base, hook)).parameters.values())[1:]
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if hook in STAGE_HOOKS and accepts(function, len(named) - 1, "stage"):
        return True
    is_optional = bool(named) and named[-1].name == "dataloader_idx" and named[-1].default == 0
    return accepts(function, len(named)) or (is_optional and accepts(function, len(named) - 1))


def _resembled_hook(name: str, hooks: list[str]) -> str | None:
    """The hook that `name` is with letters swapped, with a word replaced by a synonym, or with a small slip."""

    def spelled(text: str) -> str:
        return "".join(_SYNONYMS.get(word, word) for word in text.lower().split("_"))

    by_spelling = {spelled(hook): hook for hook in hooks}
    same_letters = [hook for hook in hooks if sorted(hook) == sorted(name)]
    found = (
        get_close_matches(name, same_letters, 1, 0.75)
        or [by_spelling[match] for match in get_close_matches(spelled(name), by_spelling, 1, _NEAR)]
        or get_close_matches(name, hooks, 1, _NEAR)
    )
    return found[0] if found else None


def _matters_to(hook: str, entry: str | None) -> bool:
    """A slip in a hook that this run would not call anyway is worth a warning only."""
    callers = {"train": ["fit"], "val": ["fit", "validate"], "test": ["test"], "predict": ["predict"]}
    return all(entry in entries for word, entries in callers.items() if re.search(f"(^|_){word}", hook))


def _own_methods(owner: Any) -> Iterator[tuple[type, str, Any]]:
    """The class, name and function of each method that the user's own classes define."""
    for cls in type(owner).__mro__:
        if cls.__module__.split(".")[0] not in ("fulmen", "torch", "builtins"):
            yield from ((cls, name, value) for name, value in vars(cls).items() if inspect.isfunction(value))


def _is_used(name: str, function: Any, owners: list[Any]) -> bool:
    """Whether the user's code calls the method: another method, the file that defines it, or the script."""
    for owner in owners:
        for _, other, method in _own_methods(owner):
            if other != name and name in names_in(getattr(inspect.unwrap(method), "__code__", method.__code__)):
                return True
    for module in (sys.modules.get(function.__module__), sys.modules.get("__main__")):
        try:
            if module is not None and re.search(rf"(?<!super\(\))\.{name}\b", inspect.getsource(module)):
                return True
        except (OSError, TypeError):  # a notebook has no file
            continue
    return False
