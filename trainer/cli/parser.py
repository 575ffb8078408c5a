"""The argument parser: jsonargparse's, with Fulmen's YAML reader and the methods that Lightning adds."""

import importlib.util
import inspect
import json
import os
import sys
import typing
from abc import ABC
from argparse import SUPPRESS
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulmen.callbacks import Callback
from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.cli import errors, yaml_io
from fulmen.cli.yaml_io import ConfigError, Document, FreeText, Quoted
from fulmen.compat.lightning import translate
from fulmen.datamodule import DataModule
from fulmen.loggers import Logger, WandbLogger
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.trainer import Trainer

try:
    import jsonargparse
    from jsonargparse import Namespace
    from jsonargparse.typing import get_registered_type, register_type
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Configs and the command line need jsonargparse. Install Fulmen with its cli extra, "
        'or run: pip install "jsonargparse[signatures]>=4.54,<5"',
        name="jsonargparse",
    ) from error

AUTOMATIC = "AUTOMATIC"
#: A class, or a tuple of classes whose subclasses a config may choose among.
Choice = type | tuple[type, ...]
_MODE = "fulmen"
#: The names that the texts of the running parse leave without a value. jsonargparse tells a loader of no parser.
_blanks: set[str] = set()


def _load_value(text: str) -> Any:
    """jsonargparse calls this for every piece of text: a whole file, or the value of one option."""
    if isinstance(text, Quoted):
        return text
    value, _, blanks = yaml_io.read(text)
    _blanks.update(blanks)
    if isinstance(value, dict) and value and ": " not in text and "\n" not in text and not any(value.values()):
        return value if '":' in text else text  # a file name such as {epoch}, or C:
    return translate(value)


jsonargparse.set_loader(_MODE, _load_value, exceptions=(ConfigError,))
jsonargparse.set_dumper(_MODE, yaml_io.write)
for _kind in (Quoted, FreeText):
    register_type(_kind, serializer=_kind, deserializer=_kind)
# jsonargparse's own writer takes any value for a timedelta, and so would save `max_time: {hours: 2}` as text.
_read_timedelta = get_registered_type(timedelta).deserializer  # type: ignore[union-attr]
register_type(timedelta, timedelta.__str__, _read_timedelta, fail_already_registered=False)
jsonargparse.set_parsing_settings(config_read_mode_fsspec_enabled=True)
jsonargparse.register_unresolvable_import_paths(torch)  # torch.relu, for one, does not know its own path


class AnyLogger(ABC):  # noqa: B024
    """The type of `trainer.logger` in a config: a Logger, or any class with its methods."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other is cls or all(hasattr(other, name) for name in ("log_metrics", "log_hyperparams"))

    @classmethod
    def __subclasses__(cls) -> list[Any]:  # among which a name without its module is looked up
        return Logger.__subclasses__()


class LightningArgumentParser(jsonargparse.ArgumentParser):
    """A jsonargparse parser that can add a Trainer's, a Module's, an optimizer's or a scheduler's arguments."""

    def __init__(
        self,
        *args: Any,
        description: str = "Train and evaluate from a config.",
        env_prefix: str = "PL",
        default_env: bool = False,
        parser_mode: str = "yaml",
        **kwargs: Any,
    ) -> None:
        if parser_mode.startswith("omegaconf") and importlib.util.find_spec("omegaconf") is None:
            raise ConfigurationError(f"parser_mode={parser_mode!r} needs OmegaConf. Run: pip install omegaconf")
        kwargs |= {"description": description, "env_prefix": env_prefix, "default_env": default_env}
        super().__init__(*args, parser_mode=_MODE if parser_mode == "yaml" else parser_mode, **kwargs)
        self.callback_keys: list[str] = []
        #: By key: the class, and the key that it is linked to.
        self.optimizers: dict[str, tuple[Choice, str]] = {}
        self.lr_schedulers: dict[str, tuple[Choice, str]] = {}
        #: Keys that only another subcommand takes. They may be in a config, since one file serves them all.
        self.foreign_keys: set[str] = set()
        self.subcommand_parsers: dict[str, LightningArgumentParser] = {}
        self._arguments: list[str] = []
        self._reading: list[tuple[str, Document]] = []

    # Adding arguments

    def add_lightning_class_args(
        self, lightning_class: Callable[..., Any], nested_key: str, subclass_mode: bool = False, required: bool = True
    ) -> list[str]:
        """Add the arguments of a Trainer, Module, DataModule or Callback class, or of a function that returns one.

        In `subclass_mode` the config chooses a subclass by `class_path`, and may leave it out if not `required`.
        """
        cls = as_class(lightning_class)
        if not issubclass(cls, Trainer | Module | DataModule | Callback):
            raise ConfigurationError(
                f"{lightning_class!r} is not a Trainer, Module, DataModule or Callback of Fulmen's. Give a subclass, "
                "or a function annotated to return one. If it comes from Lightning, change that import too."
            )
        if issubclass(cls, Callback):
            self.callback_keys.append(nested_key)
        if subclass_mode:
            self.add_subclass_arguments(cls, nested_key, fail_untyped=False, required=required)
            return [nested_key]
        if issubclass(cls, Trainer):
            return self._add_trainer(cls, nested_key)
        return self.add_class_arguments(cls, nested_key, fail_untyped=False, sub_configs=True)

    def add_class_arguments(
        self, class_type: Any, nested_key: str | None = None, *rest: Any, **options: Any
    ) -> list[str]:
        added = super().add_class_arguments(class_type, nested_key, *rest, **options)
        if class_type is WandbLogger:  # its **kwargs go to a function that jsonargparse cannot see
            for name in inspect.signature(importlib.import_module("wandb").init).parameters:
                key = f"{nested_key}.{name}" if nested_key else name
                if key not in added:
                    self.add_argument(f"--{key}", type=Any, default=SUPPRESS, help="As in wandb.init.")
                    added.append(key)
        return added

    def _add_trainer(self, cls: type, key: str) -> list[str]:
        # The CLI builds the Trainer itself, once it has collected the callbacks.
        options: dict[str, Any] = {"fail_untyped": False, "instantiate": False, "sub_configs": True}
        logger = inspect.signature(cls).parameters.get("logger")
        if logger is None:  # it may still be among the **kwargs
            is_untyped = "logger" in jsonargparse.ArgumentParser().add_class_arguments(cls, fail_untyped=False)
        else:
            is_untyped = logger.annotation in (Any, "Any", logger.empty)
        if not is_untyped:
            return self.add_class_arguments(cls, key, **options)
        added = self.add_class_arguments(cls, key, skip={"logger"}, **options)
        group = self.groups[key]  # type: ignore[index]
        group.add_argument(  # in Python any object will do, which tells a parser too little
            f"--{key}.logger",
            type=AnyLogger | list[AnyLogger] | bool | None,
            default=None if logger is None or logger.default is logger.empty else logger.default,
            sub_configs=True,
            help="A logger, a list of them, or false.",
        )
        for name in ("plugins", "model_registry"):  # Lightning prints these as null
            if f"{key}.{name}" not in added:
                group.add_argument(f"--{key}.{name}", type=_refusal(name), default=SUPPRESS, help=SUPPRESS)
        return [*added, f"{key}.logger"]

    def add_optimizer_args(
        self, optimizer_class: Choice = (Optimizer,), nested_key: str = "optimizer", link_to: str = AUTOMATIC
    ) -> None:
        """Add an optimizer's arguments, or with a tuple a choice of subclass.

        It becomes the module's optimizer, unless `link_to` names an argument to receive its `class_path` dict.
        """
        self._add_built_later(optimizer_class, Optimizer, nested_key, "params")
        self.optimizers[nested_key] = optimizer_class, link_to

    def add_lr_scheduler_args(
        self, lr_scheduler_class: Choice = (LRScheduler,), nested_key: str = "lr_scheduler", link_to: str = AUTOMATIC
    ) -> None:
        """As `add_optimizer_args`, for a scheduler."""
        self._add_built_later(lr_scheduler_class, LRScheduler, nested_key, "optimizer")
        self.lr_schedulers[nested_key] = lr_scheduler_class, link_to

    def _add_built_later(self, choice: Choice, base: type, key: str, first_argument: str) -> None:
        for cls in choice if isinstance(choice, tuple) else [choice]:
            if not (isinstance(cls, type) and issubclass(cls, base)):
                raise ConfigurationError(f"{cls!r} is not valid for {key!r}. Give a subclass of {base.__name__}.")
        options: dict[str, Any] = {"skip": {first_argument}, "instantiate": False, "fail_untyped": False}
        if isinstance(choice, tuple):
            self.add_subclass_arguments(choice, key, **options)
        else:
            self.add_class_arguments(choice, key, sub_configs=True, **options)

    # Reading

    def parse(self, given: Any, defaults: Namespace | None = None) -> Namespace:
        """A dict of settings, or a command line."""
        _blanks.clear()
        config = self.parse_object(given, defaults) if isinstance(given, dict) else self.parse_args(given, defaults)
        self._refuse_blanks(config, _blanks - ABSENT_ARGUMENTS.keys())  # those can be nothing but null
        return config

    def parse_args(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Namespace:  # type: ignore[override]
        self._arguments = list(_translated(sys.argv[1:] if args is None else args))
        config = super().parse_args(self._arguments, *rest, **options)
        self._read_free_form(config)
        return config

    def _read_free_form(self, config: Namespace) -> None:
        """In an argument annotated as a bare `dict`, jsonargparse would leave `--options.lr=1e-3` as text."""
        for option, text in errors.options_in(self._arguments):
            key, _, name = option.removeprefix("--").rpartition(".")
            hints = [getattr(each, "_typehint", None) for each in self._actions if each.dest == key]
            is_free = any(each in (dict, Mapping) for hint in hints for each in (hint, *typing.get_args(hint)))
            if is_free and isinstance(values := config.get(key), dict) and values.get(name) == text:
                with suppress(ConfigError):
                    values[name] = _load_value(text)

    def parse_object(self, obj: Any, *rest: Any, **options: Any) -> Namespace:
        return super().parse_object(self._pruned(translate(obj)) if isinstance(obj, dict) else obj, *rest, **options)

    def parse_path(self, path: Any, *rest: Any, **options: Any) -> Namespace:
        if not self._reads_yaml:
            return super().parse_path(path, *rest, **options)
        name, source = os.fspath(path), jsonargparse.Path(path, mode="fsr")
        if len(self._reading) > yaml_io.MAX_DEPTH // 4:
            self.error(f"{name}: The configs include each other without end. Remove a `config` key.")
        try:
            with source.open("rb") as file:
                document = yaml_io.read_file(file)
        except ConfigError as error:
            self.error(errors.in_file(name, error))
        if not isinstance(document.value, dict | None):
            self.error(f"{name}: A config is a mapping with keys such as trainer and model. This file holds none.")
        _blanks.update(document.blanks)
        with self.reading(name, document), source.relative_path_context():
            text = yaml_io.write(self._pruned(translate(document.value or {})))
            return self.parse_string(text, os.path.basename(name), *rest, **options)

    @property
    def _reads_yaml(self) -> bool:
        return self.parser_mode == _MODE or self.parser_mode.startswith("omegaconf")

    @contextmanager
    def reading(self, name: str, document: Document) -> Iterator[None]:
        """Errors inside are about this file."""
        self._reading.append((name, document))
        try:
            yield
        finally:
            self._reading.pop()

    def _pruned(self, config: dict[Any, Any]) -> dict[Any, Any]:
        """Without empty sections, which would erase the defaults, and without other subcommands' keys."""
        keys = self.known_keys()
        sections = {key.partition(".")[0] for key in keys if "." in key and not key.endswith(".help")}
        kept = {}
        for key, value in sorted(config.items(), key=lambda item: str(item[0]).count(".")):  # or `a` would erase `a.b`
            if key in self.subcommand_parsers and isinstance(value, dict | None):
                kept[key] = self.subcommand_parsers[key]._pruned(value or {})
            elif key in sections and not isinstance(value, dict | Namespace | str | None):
                self.error(f'Parser key "{key}": Expected a mapping of arguments, or the path of a file. Got: {value}')
            elif key not in self.foreign_keys and not (value is None and key in sections):
                self._check_empty(str(key), value, keys)
                kept[str(key)] = value
        return kept

    def _check_empty(self, key: str, value: Any, known: list[str]) -> None:
        """jsonargparse passes over an unknown key whose value is an empty mapping."""
        if isinstance(value, dict) and f"{key}.help" not in known:
            is_section = any(each.startswith(f"{key}.") for each in known)
            for name, item in value.items() if is_section else ():
                self._check_empty(f"{key}.{name}", item, known)
            if not value and not is_section and key.removesuffix("+") not in known:
                self.error(f"Option '{key}' is not accepted")

    def _refuse_blanks(self, config: Namespace, blanks: set[str]) -> None:
        """`lr:` with nothing after it is null, which jsonargparse lets pass for any type. It does check the text."""
        if blanks:
            try:
                self.validate(_spelled_out(config, blanks), skip_required=True)
            except TypeError as error:
                self.error(str(error).replace("Got value: None", "It has no value: give one, or remove it."), error)

    def known_keys(self) -> list[str]:
        own = [each.dest for each in self._actions if each.dest != SUPPRESS and each.help != SUPPRESS]
        return own + list(self.subcommand_parsers)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        parser = getattr(ex, "subcommand_parser", self)
        keys = [key for each in (parser, *parser.subcommand_parsers.values()) for key in each.known_keys()]
        message = errors.shortened(errors.with_remedy(message, keys))
        message = errors.with_place(message, self._arguments, self._reading[-1] if self._reading else None)
        if not self.exit_on_error or os.environ.get("JSONARGPARSE_DEBUG"):
            super().error(message, ex)
        self.exit(2, f"error: {message}\n")  # without the usage, which fills a screen

    # Writing and building

    def dump(self, *args: Any, **options: Any) -> str:
        if self.parser_mode != _MODE or len(args) > 1 or options.get("format") not in (None, "parser_mode", "yaml"):
            return super().dump(*args, **options)
        if options.get("with_comments"):  # only jsonargparse's own writer adds them
            return super().dump(*args, **options | {"format": "yaml"})
        header = "".join(f"# {line}\n" for line in self.dump_header or [])
        return header + super().dump(*args, **options | {"format": _MODE})

    def build(self, config: Namespace) -> Namespace:
        """`config` with an object for each class in it. A constructor's exception comes out as it is."""
        failures: list[Exception] = []
        try:
            built = self.instantiate(config, instantiators=[(partial(_construct, failures), object, True)])
        except ValueError:  # in a union of types, jsonargparse takes any exception for a value that does not fit
            if not failures:
                raise
        else:
            failures.clear()  # or the partials that it made would hold on to them
            for key, value in list(built.items()):
                built[key] = yaml_io.unmarked(value)
            return built
        raise failures[0]


# It is the default of a public argument, so it keeps the name that it was released under. See compat/old_pickles.py.
LightningArgumentParser.__module__ = "fulmen.config_parser"


def as_class(given: Callable[..., Any]) -> type:
    """A class as it is, or one whose constructor is this function."""
    return given if isinstance(given, type) else jsonargparse.class_from_function(given)


def _spelled_out(value: Any, names: set[str]) -> Any:
    """A copy of a config, with the text "null" for each None under one of these names."""
    if isinstance(value, list):
        return [_spelled_out(item, names) for item in value]
    if not isinstance(value, Namespace):
        return value
    spelled = {key: "null" if item is None and key in names else item for key, item in vars(value).items()}
    return Namespace(**{key: _spelled_out(item, names) for key, item in spelled.items()})


def _construct(failures: list[Exception], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if any(base.__module__.startswith(("fulmen.strategies", "fulmen.loggers")) for base in inspect.getmro(cls)):
        kwargs = _without_passed_on_defaults(cls, kwargs)
    try:
        return cls(*args, **yaml_io.unmarked(kwargs))
    except Exception as error:
        failures.append(error)
        raise


def _without_passed_on_defaults(cls: type, kwargs: dict[str, Any]) -> dict[str, Any]:
    """jsonargparse fills in all that `**kwargs` could reach, and Fulmen's classes refuse what they would ignore."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, skip=set(kwargs) & set(inspect.signature(cls).parameters), fail_untyped=False)
    defaults = parser.get_defaults()
    return {name: value for name, value in kwargs.items() if name not in defaults or value != defaults[name]}


def _refusal(name: str) -> Callable[[Any], NoReturn]:
    return partial(_refuse, f"Fulmen has no {name}. {ABSENT_ARGUMENTS[name]}")


def _refuse(message: str, value: Any) -> NoReturn:
    raise ValueError(message)


def _translated(arguments: Iterable[Any]) -> Iterator[Any]:
    """A command line with Fulmen's class paths in place of Lightning's."""
    option = ""
    for argument in arguments:
        prefix, value = "", argument
        if isinstance(argument, str) and argument.startswith("--"):
            option, equals, value = argument.partition("=")
            if not equals:
                yield argument
                continue
            prefix = option + equals
        ours = translate(value, option[2:])
        yield prefix + (ours if isinstance(ours, str) else json.dumps(ours)) if ours != value else argument
        option = ""
