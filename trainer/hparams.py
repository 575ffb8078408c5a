"""`save_hyperparameters`, and building an object again from what it saved."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from fulmen.checkpoints import omegaconf_types
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, suggest
from fulmen.strategies.common.members import with_members
from fulmen.strategies.common.user_code import is_library_code
from fulmen.utilities import AttributeDict, as_dict, is_settings_object, rank_zero_warn

T = TypeVar("T", bound="HasHyperparameters")


class _Constructor(classmethod):
    """A class method that refuses an instance, which it would seem to change and leave as it is."""

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            name = self.__func__.__name__
            raise TypeError(f"{name} builds a new object. Call it on the class: {type(instance).__name__}.{name}(...).")

        return super().__get__(None, owner) if instance is None else refuse


if TYPE_CHECKING:  # Type checkers know only the builtin by name.
    from builtins import classmethod as constructor
else:
    constructor = _Constructor


@with_members(
    "fulmen.compat.members.module:HyperparameterMembers",
    "_set_hparams remove_ignored_hparams",
    settable="_log_hyperparams _hparams_name",
)
class HasHyperparameters:
    """Gives a Module or a DataModule its `hparams`."""

    #: The checkpoint's keys for the values, for `hparams_name`, and for the type that Lightning passes them as.
    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    #: The one constructor argument that holds all hyperparameters, or "kwargs" if each is an argument.
    hparams_name: str = "kwargs"
    logs_hparams: bool = False
    #: Whether checkpoints also hold the hyperparameters that need pickle. The alias for Lightning switches it on.
    pickles_hparams: bool = False
    #: If that argument is an OmegaConf config: its entries without a value, such as `???`, which `hparams` leaves out.
    _unset_hparams: dict[str, str] | None = None

    @property
    def hparams(self) -> AttributeDict:
        if "_hparams" not in self.__dict__:
            self._hparams = AttributeDict()
        return self._hparams

    @hparams.setter
    def hparams(self, values: Any) -> None:
        raise AttributeError("hparams cannot be assigned. Use self.save_hyperparameters(...) or self.hparams.update.")

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters as they were when they were saved."""
        return AttributeDict(vars(self).get("_hparams_initial", {}))

    def save_hyperparameters(
        self, *args: Any, ignore: Iterable[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """Keep the arguments of `__init__` in `self.hparams` and in checkpoints.

        `args` are the names of those to keep, or one dict, Namespace or dataclass that holds them all.
        """
        arguments = _init_arguments(self, frame or inspect.currentframe().f_back)  # type: ignore[union-attr]
        names = [arg for arg in args if isinstance(arg, str)]
        for name in names:
            if name not in arguments:
                raise ConfigurationError(f"save_hyperparameters: __init__ has no {name!r}. {suggest(name, arguments)}")
        values = {name: arguments[name] for name in names} if args else arguments
        for settings in args:
            if settings is None or isinstance(settings, str):
                continue
            if not is_settings_object(settings):
                raise ConfigurationError(
                    f"save_hyperparameters got a {type(settings).__name__}. "
                    "Give names, or one dict, Namespace or dataclass."
                )
            entries, self._unset_hparams = _entries(settings)
            values.update(entries)
            self.hparams_name = _argument_name_of(settings, arguments)
        self.hparams.update(values)
        if isinstance(ignore, str):
            ignore = [ignore]
        for name in ignore or []:
            self.hparams.pop(name, None)
        self.logs_hparams = logger
        vars(self)["_hparams_initial"] = dict(self.hparams)


def _entries(settings: Any) -> tuple[dict[Any, Any], dict[Any, str] | None]:
    """The names and values in `settings` and, if it is an OmegaConf config, its entries without a value."""
    if omegaconf_types.is_config(settings):
        return omegaconf_types.split_entries(settings)
    return as_dict(settings), None


def _argument_name_of(settings: Any, arguments: dict[str, Any]) -> str:
    """The argument that `settings` came from. It is found by its keys, as it may have been converted: `vars(args)`."""
    keys = _entries(settings)[0].keys()
    for name, value in arguments.items():
        if is_settings_object(value) and _entries(value)[0].keys() == keys:
            return name
    return "kwargs"


def construct(
    cls: type[T], saved: Mapping[str, Any], checkpoint: dict[str, Any], prefix: str, overrides: dict[str, Any]
) -> T:
    """Call `cls` with the `saved` hyperparameters that it takes, and with `overrides`.

    The checkpoint's keys that begin with `prefix` say how they were passed.
    """
    parameters = inspect.signature(cls.__init__).parameters
    if (
        unread := set(checkpoint.get("fulmen", {}).get(f"{prefix}pickled_hparams", []))
        - saved.keys()
        - overrides.keys()
    ):
        raise ConfigurationError(
            f"The hyperparameters {sorted(unread)} are Python objects, whose loading would run code. If you trust the "
            "checkpoint, pass weights_only=False. Or pass them as arguments."
        )
    hparams_name = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME, "kwargs")
    unset = checkpoint.get("fulmen", {}).get(f"{prefix}unset_hparams")
    if hparams_name == "kwargs" or hparams_name not in parameters:
        arguments = _entries(saved)[0]
    elif unset is None:
        arguments = {hparams_name: AttributeDict(_entries(saved)[0])}
    else:
        values = {name: omegaconf_types.escaped(value) for name, value in saved.items()}
        arguments = {hparams_name: omegaconf_types.from_containers({**unset, **values})}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        unknown = overrides.keys() - parameters.keys()
        if unknown and is_library_code(cls.__init__):
            rank_zero_warn(f"{cls.__name__} does not take {sorted(unknown)}, which are left out.")
        else:
            reject_unknown(cls, unknown)
        overrides = {name: value for name, value in overrides.items() if name in parameters}
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    hints = _type_hints(cls.__init__)
    arguments = {name: _as_annotated(value, hints.get(name)) for name, value in arguments.items()} | overrides
    for name, parameter in list(parameters.items())[1:]:
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and name not in arguments:
            raise ConfigurationError(
                f"{cls.__name__} needs {name!r}, which the checkpoint does not hold. "
                f"Pass it: load_from_checkpoint(path, {name}=...)."
            )
    return cls(**arguments)


def _as_annotated(value: Any, annotation: Any) -> Any:
    """A stored config as the dataclass that the user's code names. The file never chooses a class."""
    for cls in (annotation, *typing.get_args(annotation)):
        if isinstance(value, AttributeDict) and isinstance(cls, type) and dataclasses.is_dataclass(cls):
            hints = _type_hints(cls)
            names = [field.name for field in dataclasses.fields(cls) if field.init and field.name in value]
            return cls(**{name: _as_annotated(value[name], hints.get(name)) for name in names})
    return value


def _type_hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError):  # Only a type checker can resolve some annotations.
        return {}


def _init_arguments(instance: Any, frame: FrameType | None) -> dict[str, Any]:
    """The arguments of every `__init__` of `instance` that is running. A subclass's win over its parent's."""
    if dataclasses.is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
    arguments: dict[str, Any] = {}
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is instance:
                arguments |= {name: values[name] for name in names[1:] if name in values}
                arguments |= values.get(keywords or "", {})
        frame = frame.f_back
    return arguments
