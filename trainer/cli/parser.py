"""The argument parser: jsonargparse's, with Fulmen's YAML loader and the methods that Lightning adds."""

import importlib.util
import inspect
import os
import sys
import typing
from abc import ABC
from argparse import SUPPRESS
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulmen.callbacks import Callback
from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.cli import backend, building, errors, locations, quoting, yaml_io
from fulmen.cli.backend import PARSER_MODE, ArgumentParser, Namespace
from fulmen.cli.yaml_io import ConfigError, Document
from fulmen.compat.lightning import translate, translate_arguments
from fulmen.datamodule import DataModule
from fulmen.loggers import Logger, WandbLogger
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.trainer import Trainer

#: As `link_to`: the CLI gives the optimizer or the scheduler to the module by itself.
AUTOMATIC = "AUTOMATIC"
#: A class, or a tuple of classes whose subclasses a config may choose among.
Choice = type | tuple[type, ...]
#: How long a chain of configs may be in which each names the next under `config`.
_MAX_INCLUDES = 10


class AnyLogger(ABC):  # noqa: B024
    """The type of `trainer.logger` in a config: a Logger, or any class with its methods."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other is cls or all(hasattr(other, name) for name in ("log_metrics", "log_hyperparams"))

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """jsonargparse looks among these for a class that is named without its module."""
        return Logger.__subclasses__()


class LightningArgumentParser(ArgumentParser):
    """A jsonargparse parser that can add a Trainer's, a Module's, an optimizer's or a scheduler's arguments."""

    #: The `--config` files that this parser has read, by name, for the lines in its errors.
    _configs: Mapping[str, Document] = {}
    #: The texts that were marked when `parse` returned them. See quoting.py.
    _quoted_texts: frozenset[str] = frozenset()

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
        super().__init__(*args, parser_mode=PARSER_MODE if parser_mode == "yaml" else parser_mode, **kwargs)
        self.callback_keys: list[str] = []
        #: By key: the class, and the key that it is linked to.
        self.optimizers: dict[str, tuple[Choice, str]] = {}
        self.lr_schedulers: dict[str, tuple[Choice, str]] = {}
        #: Keys that only another subcommand takes. They may be in a config, since one file serves them all.
        self.foreign_keys: set[str] = set()
        self.subcommand_parsers: dict[str, LightningArgumentParser] = {}
        #: The command line of the latest parse.
        self._arguments: list[str] = []
        #: The config that is being applied, after those that have included it.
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
        if class_type is WandbLogger:  # Its **kwargs go to a function that jsonargparse cannot see.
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
        if logger is None:  # It may still be among the **kwargs.
            is_untyped = "logger" in ArgumentParser().add_class_arguments(cls, fail_untyped=False)
        else:
            own_annotation = inspect.signature(Trainer).parameters["logger"].annotation
            is_untyped = logger.annotation in (Any, "Any", logger.empty, own_annotation)
        if not is_untyped:
            return self.add_class_arguments(cls, key, **options)
        added = self.add_class_arguments(cls, key, skip={"logger"}, **options)
        group = self.groups[key]  # type: ignore[index]
        # As in Python, any class with a logger's methods will do.
        group.add_argument(
            f"--{key}.logger",
            type=AnyLogger | list[AnyLogger] | bool | None,
            default=None if logger is None or logger.default is logger.empty else logger.default,
            sub_configs=True,
            help="A logger, a list of them, or false.",
        )
        if f"{key}.model_registry" not in added:  # Lightning prints it as null.
            refusal = partial(refuse_value, f"Fulmen has no model_registry. {ABSENT_ARGUMENTS['model_registry']}")
            group.add_argument(f"--{key}.model_registry", type=refusal, default=SUPPRESS, help=SUPPRESS)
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
        """Add a class that is built later than the rest, because its `first_argument` does not exist yet."""
        classes = choice if isinstance(choice, tuple) else (choice,)
        for cls in classes:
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
        backend.blank_keys.clear()
        config = self.parse_object(given, defaults) if isinstance(given, dict) else self.parse_args(given, defaults)
        self._refuse_blanks(config, backend.blank_keys - ABSENT_ARGUMENTS.keys())  # Those can be nothing but null.

        # The caller gets ordinary text, which any YAML writer takes. `dump` and `instantiate` mark it again.
        quoted_texts: set[str] = set()
        quoting.unmarked(config, quoted_texts)
        for parser in self._with_subcommand_parsers():
            parser._quoted_texts |= quoted_texts
        return config

    def parse_args(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Namespace:  # type: ignore[override]
        self._arguments = list(translate_arguments(sys.argv[1:] if args is None else args))
        with backend.remote_configs():
            config = super().parse_args(self._arguments, *rest, **options)
        self._load_untyped_dict_items(config)
        return config

    def parse_object(self, obj: Any, *rest: Any, **options: Any) -> Namespace:
        if isinstance(obj, dict):
            obj = self._pruned(translate(obj))
        with backend.remote_configs():
            return super().parse_object(obj, *rest, **options)

    def parse_path(self, path: Any, *rest: Any, **options: Any) -> Namespace:
        is_yaml = self.parser_mode == PARSER_MODE or self.parser_mode.startswith("omegaconf")
        with backend.remote_configs():
            if not is_yaml:
                return super().parse_path(path, *rest, **options)
            name = os.fspath(path)
            source = backend.Path(path, mode="fsr")
            document = self._read_config(name, source)
            with self.reading(name, document), source.relative_path_context():
                # jsonargparse has no public way to apply a dict as it applies a `--config`, so it gets text again.
                text = yaml_io.write(self._pruned(translate(document.value or {})))
                return self.parse_string(text, os.path.basename(name), *rest, **options)

    def _read_config(self, name: str, source: backend.Path) -> Document:
        if len(self._reading) > _MAX_INCLUDES:
            self.error(f"{name}: The configs include each other without end. Remove a `config` key.")
        try:
            with source.open("rb") as file:
                document = yaml_io.read_file(file)
        except ConfigError as error:
            self.error(locations.in_file(name, error))
        if not isinstance(document.value, dict | None):
            problem = "A config is a mapping with keys such as trainer and model. This file holds none."
            self.error(f"{name}: {problem} {document.odd_space}".rstrip())
        self._configs = {**self._configs, name: document}
        backend.blank_keys.update(document.blanks)
        return document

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
        known = self.known_keys()
        sections = {key.partition(".")[0] for key in known if "." in key and not key.endswith(".help")}
        kept = {}
        # Dotted keys come last, because a later `a` would erase `a.b`.
        for key, value in sorted(config.items(), key=lambda item: str(item[0]).count(".")):
            is_empty_section = key in sections and value is None
            if key in self.subcommand_parsers and isinstance(value, dict | None):
                kept[key] = self.subcommand_parsers[key]._pruned(value or {})
            elif key in sections and not isinstance(value, dict | Namespace | str | None):
                self.error(f'Parser key "{key}": Expected a mapping of arguments, or the path of a file. Got: {value}')
            elif key not in self.foreign_keys and not is_empty_section:
                self._refuse_unknown_empty_mappings(str(key), value, known)
                kept[str(key)] = value
        return kept

    def _refuse_unknown_empty_mappings(self, key: str, value: Any, known: list[str]) -> None:
        """jsonargparse passes over an unknown key whose value is an empty mapping."""
        takes_a_class = f"{key}.help" in known
        if not isinstance(value, dict) or takes_a_class:
            return
        if any(known_key.startswith(f"{key}.") for known_key in known):
            for name, item in value.items():
                self._refuse_unknown_empty_mappings(f"{key}.{name}", item, known)
        elif not value and key.removesuffix("+") not in known:
            self.error(f"Option '{key}' is not accepted")

    def _load_untyped_dict_items(self, config: Namespace) -> None:
        """In an argument annotated as a bare `dict`, jsonargparse would leave `--options.lr=1e-3` as text."""
        for option, text in locations.options_in(self._arguments):
            key, _, name = option.removeprefix("--").rpartition(".")
            hints = [getattr(action, "_typehint", None) for action in self._actions if action.dest == key]
            is_untyped = any(kind in (dict, Mapping) for hint in hints for kind in (hint, *typing.get_args(hint)))
            if is_untyped and isinstance(values := config.get(key), dict) and values.get(name) == text:
                with suppress(ConfigError):
                    values[name] = backend.load_value(text)

    def _refuse_blanks(self, config: Namespace, blanks: set[str]) -> None:
        """`lr:` with nothing after it is None, which jsonargparse accepts for any type. It does check "null"."""
        if not blanks:
            return
        try:
            self.validate(_with_null_as_text(config, blanks), skip_required=True)
        except TypeError as error:
            self.error(str(error).replace("Got value: None", "It has no value: give one, or remove it."), error)

    def known_keys(self) -> list[str]:
        """The dotted keys of the arguments that the help shows, and the subcommands."""
        keys = [action.dest for action in self._actions if SUPPRESS not in (action.dest, action.help)]
        return keys + list(self.subcommand_parsers)

    def _with_subcommand_parsers(self) -> list["LightningArgumentParser"]:
        return [self, *self.subcommand_parsers.values()]

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        failed_parser = getattr(ex, "subcommand_parser", self)
        known = [key for parser in failed_parser._with_subcommand_parsers() for key in parser.known_keys()]
        message = errors.shortened(errors.with_remedy(message, known))

        configs: dict[str, Document] = {}
        for parser in self._with_subcommand_parsers():
            configs.update(parser._configs)
        reading = self._reading[-1] if self._reading else None
        message = locations.with_location(message, self._arguments, configs, reading)
        message = locations.with_likely_causes(message, self._arguments, configs, reading)

        if not self.exit_on_error or os.environ.get("JSONARGPARSE_DEBUG"):
            super().error(message, ex)
        self.exit(2, f"error: {message}\n")  # This leaves out the usage, which fills a screen.

    # Writing and building

    def dump(self, *args: Any, **options: Any) -> str:
        args, options = self._marked_again((args, options))
        asks_for_yaml = len(args) <= 1 and options.get("format") in (None, "parser_mode", "yaml")
        with backend.strict_timedeltas(), backend.quoted_text_in_safe_dump():
            if self.parser_mode != PARSER_MODE or not asks_for_yaml:
                return super().dump(*args, **options)
            if options.get("with_comments"):  # Only jsonargparse's own dumper adds them.
                return super().dump(*args, **options | {"format": "yaml"})
            header = "".join(f"# {line}\n" for line in self.dump_header or [])
            return header + super().dump(*args, **options | {"format": PARSER_MODE})

    def instantiate(self, namespace: Namespace, *rest: Any, **options: Any) -> Namespace:
        return super().instantiate(self._marked_again(namespace), *rest, **options)

    def build(self, config: Namespace) -> Namespace:
        """`config` with an object for each class in it. A constructor's exception comes out as it is."""
        return building.build(self, config)

    def _marked_again(self, value: Any) -> Any:
        if not self._quoted_texts:
            return value
        return quoting.marked(value, lambda text: text in self._quoted_texts)


# It is the default of a public argument, so it keeps the name that it was released under. See compat/old_pickles.py.
LightningArgumentParser.__module__ = "fulmen.config_parser"


def as_class(given: Callable[..., Any]) -> type:
    """A class as it is, or one whose constructor is this function."""
    return given if isinstance(given, type) else backend.class_from_function(given)


def refuse_value(message: str, value: Any) -> NoReturn:
    """The `type` of an argument that may only be null."""
    raise ValueError(message)


def _with_null_as_text(value: Any, names: set[str]) -> Any:
    """A copy of a config, with the text "null" for each None under one of these names."""
    if isinstance(value, list):
        return [_with_null_as_text(item, names) for item in value]
    if not isinstance(value, Namespace):
        return value
    items = {}
    for key, item in vars(value).items():
        items[key] = "null" if item is None and key in names else _with_null_as_text(item, names)
    return Namespace(**items)
