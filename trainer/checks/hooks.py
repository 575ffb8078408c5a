"""Checks of a module, a data module and the callbacks, for mistakes that would otherwise be ignored."""

from __future__ import annotations

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Callback
from fulmen.checks.absent import ABSENT_HOOKS, ABSENT_STEP_PARAMETERS
from fulmen.checks.findings import Finding
from fulmen.checks.hyperparameters import conflicting_hyperparameters, unstorable_hyperparameters
from fulmen.checks.signatures import STAGE_HOOKS, hook_names
from fulmen.datamodule import DataModule
from fulmen.hooks import DataHooks, ModuleHooks
from fulmen.strategies import Strategy
from fulmen.strategies.common.members import LazyMember
from fulmen.strategies.common.user_code import accepts, defines, is_library_code, names_in, overrides, user_methods

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: The hooks that each of the Trainer's entry points cannot do without.
_REQUIRED = {"fit": ["training_step", "configure_optimizers"], "validate": ["validation_step"], "test": ["test_step"]}
#: The most arguments that each step gets.
_STEP_ARGUMENTS = {"training_step": 2, "validation_step": 3, "test_step": 3, "predict_step": 3}
#: A hook with such a word in its name is called by these entry points only.
_CALLERS = {"train": ["fit"], "val": ["fit", "validate"], "test": ["test"], "predict": ["predict"]}
_SYNONYMS = {
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "testing": "test",
    "prediction": "predict",
    "begin": "start",
    "loader": "dataloader",
}
#: How alike two names must be, by difflib's ratio, for one to count as a misspelling of the other.
_MISSPELLING_RATIO = 0.92


def check_hooks(trainer: Trainer) -> Iterator[Finding]:
    """Hooks that are misspelt, outdated or missing, and settings that manual optimization would ignore."""
    module = trainer.lightning_module
    entry_point = trainer.state.fn
    owners_and_bases: list[tuple[Any, type]] = [(module, ModuleHooks)]
    owners_and_bases += [(callback, Callback) for callback in trainer.callbacks]
    if trainer.datamodule is not None:
        owners_and_bases.append((trainer.datamodule, DataModule))
    owners = [owner for owner, _ in owners_and_bases]

    for owner, base in owners_and_bases:
        yield from _check_names(owner, base, entry_point, owners)
        yield from _check_signatures(owner, base)
    yield from _check_required(module, entry_point, trainer.strategy.provides_optimizer)
    yield from _check_strategy(trainer.strategy, owners)
    if entry_point == "fit" and not module.automatic_optimization:
        if trainer.gradient_clip_val:
            yield Finding(
                "error", "Manual optimization ignores gradient_clip_val.", "Call self.clip_gradients instead."
            )
        if trainer.accumulate_grad_batches != 1:
            yield Finding(
                "error", "Manual optimization ignores accumulate_grad_batches.", "Step every nth batch instead."
            )


def check_stored_state(trainer: Trainer) -> Iterator[Finding]:
    """What a checkpoint will not be able to hold."""
    keys = Counter(callback.state_key for callback in trainer.callbacks if overrides(callback, "state_dict", Callback))
    for key, count in keys.items():
        if count > 1:
            yield Finding(
                "error", f"{count} callbacks would save their state as {key!r}.", "Give each its own state_key."
            )
    are_logged = trainer.loggers and trainer.enable_autolog_hparams
    if are_logged and (names := conflicting_hyperparameters(trainer.lightning_module, trainer.datamodule)):
        yield Finding(
            "error",
            f"The module and the DataModule give the hyperparameters {names} different values, and only one of each "
            "could be logged.",
            f"Rename them, or on one side use save_hyperparameters(ignore={names}) or logger=False.",
        )
    if trainer.state.fn != "fit":
        return
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and (left_out := unstorable_hyperparameters(owner)):
            reason = "they cannot be pickled" if owner.pickles_hparams else "loading them would run code"
            yield Finding(
                "warning",
                f"Checkpoints will not hold the hyperparameters {left_out}, since {reason}.",
                "Pass them to load_from_checkpoint, and silence this with "
                f"save_hyperparameters(ignore={sorted(left_out)}).",
            )


def _check_strategy(strategy: Strategy, owners: list[Any]) -> Iterator[Finding]:
    """The methods that Lightning would call on a strategy, and that Fulmen does not."""
    for _, name, function in user_methods(type(strategy)):
        if isinstance(vars(Strategy).get(name), LazyMember) and not _is_called(name, function, [strategy, *owners]):
            message = f"{type(strategy).__name__}.{name} is a method of Lightning's strategies that nothing calls here."
            yield Finding("warning", message, "Move its code to a method of fulmen.strategies.Strategy, or a callback.")


def _check_required(module: Module, entry_point: str | None, has_optimizer: bool) -> Iterator[Finding]:
    for hook in _REQUIRED.get(str(entry_point), []):
        if defines(module, hook, ModuleHooks) or (hook == "configure_optimizers" and has_optimizer):
            continue
        helpers = [name for _, name, _ in user_methods(type(module)) if not hasattr(ModuleHooks, name)]
        closest = get_close_matches(hook, helpers, n=1, cutoff=0.8)
        remedy = f"Is {closest[0]!r} meant to be it?" if closest else "Add it."
        yield Finding("error", f"{entry_point} needs {hook}, which {type(module).__name__} does not define.", remedy)


# Signatures


def _check_signatures(owner: Any, base: type) -> Iterator[Finding]:
    for hook in hook_names(base):
        if not defines(owner, hook, base):
            continue
        method = getattr(owner, hook)
        parameters = list(inspect.signature(method).parameters)
        # Even with a default, such a parameter would be given another argument, or never the one that it stands for.
        outdated = [name for name in parameters if name in ABSENT_STEP_PARAMETERS]
        if outdated and hook in (*_STEP_ARGUMENTS, "optimizer_step"):
            message = f"{hook} takes {outdated[0]!r}, which Fulmen does not pass."
            yield Finding("error", message, ABSENT_STEP_PARAMETERS[outdated[0]])
        elif hook in _STEP_ARGUMENTS and "dataloader_iter" in parameters and not accepts(method, 0, "dataloader_iter"):
            yield Finding("error", f"{hook} takes more than dataloader_iter.", "Make it the only parameter.")
        elif not _takes_arguments_of(method, base, hook):
            if hook in _STEP_ARGUMENTS:
                expected = ["self", "batch", "batch_idx"]
            else:
                expected = list(inspect.signature(getattr(base, hook)).parameters)
            given = ", ".join(["self", *parameters])
            message = f"{type(owner).__name__}.{hook} takes ({given}), which may be its form in Lightning 1.x."
            yield Finding("warning" if is_library_code(method) else "error", message, f"Use ({', '.join(expected)}).")


def _takes_arguments_of(method: Any, base: type, hook: str) -> bool:
    """Whether `method` can be called with the arguments that `hook` gets."""
    if hook in _STEP_ARGUMENTS:
        return any(accepts(method, count) for count in range(1, _STEP_ARGUMENTS[hook] + 1))
    parameters = list(inspect.signature(getattr(base, hook)).parameters.values())[1:]
    named = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if hook in STAGE_HOOKS and accepts(method, len(named) - 1, "stage"):
        return True
    last_is_optional = bool(named) and named[-1].name == "dataloader_idx" and named[-1].default == 0
    if hook == "configure_gradient_clipping" and accepts(method, 1, *(parameter.name for parameter in named[1:])):
        return True
    return accepts(method, len(named)) or (last_is_optional and accepts(method, len(named) - 1))


# Names


def _check_names(owner: Any, base: type, entry_point: str | None, owners: list[Any]) -> Iterator[Finding]:
    """The methods that seem meant as hooks, and that nothing calls."""
    undefined_hooks = [hook for hook in hook_names(base) if not overrides(owner, hook, base)]
    hook_functions = [getattr(type(owner), hook) for hook in hook_names(base)]
    for cls, name, function in user_methods(type(owner)):
        is_hook = hasattr(base, name) or hasattr(DataHooks, name)
        is_alias_of_hook = function in hook_functions
        if name.startswith("_") or is_hook or is_alias_of_hook:
            continue

        if name in ABSENT_HOOKS:
            intended = name
            remedy = ABSENT_HOOKS[name]
        elif (similar := _similar_hook(name, undefined_hooks)) and _could_be(getattr(owner, name), base, similar):
            intended = similar
            remedy = f"Did you mean {similar!r}? If it is a helper, begin its name with an underscore."
        else:
            continue
        if _is_called(name, function, owners):
            continue

        # It is only a warning in a library or a mixin, which may be beyond the user's reach, and in a hook that this
        # entry point would not call anyway.
        is_error = issubclass(cls, base) and not is_library_code(function) and _calls(entry_point, intended)
        message = f"{type(owner).__name__}.{name} is not a hook, and nothing calls it."
        yield Finding("error" if is_error else "warning", message, remedy)


def _similar_hook(name: str, hooks: list[str]) -> str | None:
    """The hook that `name` is with letters swapped, with a word replaced by a synonym, or slightly misspelt."""
    same_letters = [hook for hook in hooks if sorted(hook) == sorted(name)]
    if found := get_close_matches(name, same_letters, n=1, cutoff=0.75):
        return found[0]
    by_normal_form = {_normal_form(hook): hook for hook in hooks}
    if found := get_close_matches(_normal_form(name), by_normal_form, n=1, cutoff=_MISSPELLING_RATIO):
        return by_normal_form[found[0]]
    if found := get_close_matches(name, hooks, n=1, cutoff=_MISSPELLING_RATIO):
        return found[0]
    return None


def _normal_form(name: str) -> str:
    return "".join(_SYNONYMS.get(word, word) for word in name.lower().split("_"))


def _could_be(method: Any, base: type, hook: str) -> bool:
    """Whether `method` takes what `hook` gets. Almost any could take a step's arguments, so their names count."""
    if not callable(method) or not _takes_arguments_of(method, base, hook):
        return False
    return hook not in _STEP_ARGUMENTS or any("batch" in name for name in inspect.signature(method).parameters)


def _calls(entry_point: str | None, hook: str) -> bool:
    """Whether `fit`, `validate`, `test` or `predict` would call a hook, going by the hook's name."""
    return all(entry_point in callers for word, callers in _CALLERS.items() if re.search(f"(^|_){word}", hook))


def _is_called(name: str, function: Any, owners: list[Any]) -> bool:
    """Whether the user's code calls the method: another method, the file that defines it, or the script."""
    for owner in owners:
        for _, caller_name, caller in user_methods(type(owner)):
            code = getattr(inspect.unwrap(caller), "__code__", caller.__code__)
            if caller_name != name and name in names_in(code):
                return True
    for module in (sys.modules.get(function.__module__), sys.modules.get("__main__")):
        try:
            if module is not None and re.search(rf"(?<!super\(\))\.{name}\b", inspect.getsource(module)):
                return True
        except (OSError, TypeError):  # A notebook has no file.
            continue
    return False
