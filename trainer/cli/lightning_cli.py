"""LightningCLI: a run from a YAML config and the command line. docs/cli.md describes it."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import fulmen
from fulmen.checkpoints import storage
from fulmen.checkpoints.io import open_checkpoint
from fulmen.checks.defaults import as_callbacks, in_order
from fulmen.cli import quoting, yaml_io
from fulmen.cli.backend import Namespace
from fulmen.cli.parser import AUTOMATIC, Choice, LightningArgumentParser, as_class
from fulmen.cli.save_config import SaveConfigCallback
from fulmen.compat.lightning import class_path, translate
from fulmen.data.seeding import seed_everything
from fulmen.datamodule import DataModule
from fulmen.hooks import ModuleHooks
from fulmen.module import Module
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import overrides
from fulmen.trainer import Trainer
from fulmen.utilities import rank_zero_info, rank_zero_warn

ArgsType = list[str] | dict[str, Any] | Namespace | None
#: Annotate a module's arguments with these, and a config can choose their class and their settings.
OptimizerCallable = Callable[[Iterable[Any]], Optimizer]
LRSchedulerCallable = Callable[[Optimizer], LRScheduler]
LRSchedulerTypeUnion = LRScheduler


class ReduceLROnPlateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """torch's scheduler, with the name of the metric that it follows."""

    def __init__(self, optimizer: Optimizer, monitor: str, *args: Any, **kwargs: Any) -> None:
        self.monitor = monitor
        super().__init__(optimizer, *args, **kwargs)


class LightningCLI:
    """Reads a config and the command line, builds the module, the data and the Trainer, and runs a subcommand.

    The arguments, and the methods to override, are Lightning's.
    """

    def __init__(
        self,
        model_class: Callable[..., Module] | None = None,
        datamodule_class: Callable[..., DataModule] | None = None,
        save_config_callback: type[SaveConfigCallback] | None = SaveConfigCallback,
        save_config_kwargs: dict[str, Any] | None = None,
        trainer_class: Callable[..., Trainer] = Trainer,
        trainer_defaults: dict[str, Any] | None = None,
        seed_everything_default: bool | int = True,
        parser_kwargs: dict[str, Any] | None = None,
        parser_class: type[LightningArgumentParser] = LightningArgumentParser,
        subclass_mode_model: bool = False,
        subclass_mode_data: bool = False,
        args: ArgsType = None,
        run: bool = True,
        auto_configure_optimizers: bool = True,
        load_from_checkpoint_support: bool = True,
    ) -> None:
        self.model_class = model_class
        self.subclass_mode_model = subclass_mode_model or model_class is None
        self.datamodule_class = datamodule_class
        self.subclass_mode_data = subclass_mode_data or datamodule_class is None
        self.save_config_callback = save_config_callback
        self.save_config_kwargs = save_config_kwargs or {}
        self.trainer_class = trainer_class
        self.trainer_defaults = trainer_defaults or {}
        self.parser_class = parser_class
        self.parser_kwargs = parser_kwargs or {}
        self.seed_everything_default = seed_everything_default
        self.auto_configure_optimizers = auto_configure_optimizers
        self.load_from_checkpoint_support = load_from_checkpoint_support

        by_subcommand = {name: value for name, value in self.parser_kwargs.items() if name in self.subcommands()}
        shared = {name: value for name, value in self.parser_kwargs.items() if name not in by_subcommand}
        self.setup_parser(run, shared, by_subcommand)
        self.parse_arguments(self.parser, args)
        self.subcommand: str | None = self.config["subcommand"] if run else None
        self._seed()
        self.before_instantiate_classes()
        self.instantiate_classes()
        self.after_instantiate_classes()
        if self.subcommand is not None:
            self._run(self.subcommand)

    # The parser

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        """Each subcommand, and those arguments of its method that are not options.

        The method is the Trainer's of that name. One of this class is called in its place, if there is one.
        """
        evaluations = {name: {"model", "dataloaders", "datamodule"} for name in ("validate", "test", "predict")}
        return {"fit": {"model", "train_dataloaders", "val_dataloaders", "datamodule"}, **evaluations}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = self.parser_class(**{"dump_header": [f"fulmen=={fulmen.__version__}"], **kwargs})
        parser.add_argument("-c", "--config", action="config", help="A YAML or JSON file. Later ones override it.")
        return parser

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        self.parser = self.init_parser(**main_kwargs)
        self._method_arguments: dict[str, list[str]] = {}
        if not add_subcommands:
            self._add_arguments(self.parser)
            return
        trainer_class = as_class(self.trainer_class)
        choices = self.parser.add_subcommands()
        inherited = {name: main_kwargs[name] for name in ("parser_mode", "exit_on_error") if name in main_kwargs}
        for name, skipped in self.subcommands().items():
            owner = trainer_class if hasattr(trainer_class, name) else type(self)
            summary = (inspect.getdoc(getattr(owner, name)) or name).partition("\n")[0]
            parser = self.init_parser(**{"description": summary, **inherited, **subparser_kwargs.get(name, {})})
            self._add_arguments(parser)
            self._method_arguments[name] = parser.add_method_arguments(owner, name, skip=set(skipped))
            choices.add_subcommand(name, parser, help=summary)
            self.parser.subcommand_parsers[name] = parser
        method_keys = {key for keys in self._method_arguments.values() for key in keys}
        for parser in self.parser.subcommand_parsers.values():
            parser.foreign_keys = method_keys - set(parser.known_keys())

    def _add_arguments(self, parser: LightningArgumentParser) -> None:
        self.add_default_arguments_to_parser(parser)
        self.add_core_arguments_to_parser(parser)
        self.add_arguments_to_parser(parser)
        if self.auto_configure_optimizers and not parser.optimizers:
            parser.add_optimizer_args()
        if self.auto_configure_optimizers and not parser.lr_schedulers:
            parser.add_lr_scheduler_args()
        self.link_optimizers_and_lr_schedulers(parser)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--seed_everything",
            type=bool | int,
            default=self.seed_everything_default,
            help="The seed. true takes PL_GLOBAL_SEED, or 0; false seeds nothing.",
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        defaults = {f"trainer.{name}": value for name, value in self.trainer_defaults.items() if name != "callbacks"}
        for key, value in defaults.items():
            if isinstance(value, timedelta):  # Saved as text, it would not be in a form that the Trainer reads.
                defaults[key] = {"seconds": value.total_seconds()}
        parser.set_defaults(translate(defaults))
        parser.add_lightning_class_args(self.model_class or Module, "model", self.subclass_mode_model)
        needs_data = self.datamodule_class is not None  # Otherwise the module may have the loaders.
        parser.add_lightning_class_args(
            self.datamodule_class or DataModule, "data", self.subclass_mode_data, needs_data
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Override it to add arguments, change defaults and link arguments."""

    @staticmethod
    def link_optimizers_and_lr_schedulers(parser: LightningArgumentParser) -> None:
        for key, (choice, target) in (parser.optimizers | parser.lr_schedulers).items():
            if target != AUTOMATIC:
                # Where the config chooses the class, its value has a class_path already.
                convert = None if isinstance(choice, tuple) else partial(_spec, choice)
                parser.link_arguments(key, target, convert)

    # Parsing

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Set `self.config` from `args`, by default the command line."""
        given = args.as_dict() if isinstance(args, Namespace) else args
        self.config: Namespace = parser.parse(given)
        subcommand = self.config.get("subcommand")
        if not subcommand or not self.load_from_checkpoint_support:
            return
        path = self.config[subcommand].get("ckpt_path")
        if path and path not in ("last", "best") and storage.resolve(path).exists():
            self._default_to_checkpoint(partial(parser.parse, given), subcommand, path)

    def _default_to_checkpoint(self, parse: Callable[[Namespace], Namespace], subcommand: str, path: str) -> None:
        """Parse again, with the checkpoint's hyperparameters for the module's defaults. What is given still wins."""
        checkpoint = open_checkpoint(path, self.config[subcommand].get("weights_only"), loads=())
        key = f"{subcommand}.model.init_args" if self.subclass_mode_model else f"{subcommand}.model"
        present = vars(self.config.get(key) or Namespace())
        saved = {
            name: _with_text_protected(value)
            for name, value in checkpoint.get("hyper_parameters", {}).items()
            if name in present and _is_data(value) and _is_data(present[name]) and value != present[name]
        }
        if not saved or checkpoint.get("hparams_name", "kwargs") != "kwargs":
            return
        defaults = Namespace()
        defaults[key] = Namespace(**saved)
        if self.subclass_mode_model:
            defaults[f"{subcommand}.model.class_path"] = self.config[f"{subcommand}.model.class_path"]
        with self.parser.reading(f"The hyperparameters of {path}", yaml_io.Document(None, {}, set())):
            self.config = parse(defaults)
        parsed = vars(self.config[key])
        taken = {name: value for name, value in parsed.items() if name in saved and value != present[name]}
        for name, value in taken.items():
            if not _is_data(value):
                self.parser.error(f"{path} names code for model.{name}, which only a config may do. Give it there.")
        if taken:
            listing = ", ".join(f"model.{name}={value!r}" for name, value in taken.items())
            rank_zero_info(f"From the checkpoint: {listing}")

    def _section(self, config: Namespace) -> Namespace:
        """The part of `config` that belongs to the running subcommand."""
        return config if self.subcommand is None else config[self.subcommand]

    def _get(self, config: Namespace, key: str, default: Any = None) -> Any:
        """A value of the running subcommand. Subclasses of Lightning's CLI use it, and `_parser`, by these names."""
        return self._section(config).get(key, default)

    def _parser(self, subcommand: str | None) -> LightningArgumentParser:
        return self.parser if subcommand is None else self.parser.subcommand_parsers[subcommand]

    def _seed(self) -> None:
        seed = self._get(self.config, "seed_everything")
        if seed is not False and seed is not None:
            self._section(self.config)["seed_everything"] = seed_everything(None if seed is True else seed)

    # Building

    def before_instantiate_classes(self) -> None:
        """Override it to read or change `self.config`."""

    def instantiate_classes(self) -> None:
        """Set `config_init`, `model`, `datamodule` and `trainer`."""
        self.config_init = self.parser.build(self.config)
        self.model = self._get(self.config_init, "model")
        self.datamodule = self._get(self.config_init, "data")
        if self.auto_configure_optimizers:
            self._set_configure_optimizers()
        self.trainer = self.instantiate_trainer()

    def after_instantiate_classes(self) -> None:
        """Override it to use `self.model`, `self.datamodule` and `self.trainer` before the subcommand runs."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """A Trainer from the config, with `kwargs` in place of the config's values."""
        parser = self._parser(self.subcommand)
        section = self._get(self.config_init, "trainer", Namespace())
        arguments = {**vars(section), **kwargs}
        added = [callback for key in parser.callback_keys if (callback := self._get(self.config_init, key))]
        added += as_callbacks(self.trainer_defaults.get("callbacks"))
        if self.save_config_callback is not None and not arguments.get("fast_dev_run"):
            added.append(self.save_config_callback(parser, self._section(self.config), **self.save_config_kwargs))
        if "callbacks" in arguments:
            arguments["callbacks"] = as_callbacks(arguments["callbacks"]) + added
            return self.trainer_class(**arguments)
        # This class or function takes no callbacks, so they are added afterwards.
        trainer = self.trainer_class(**arguments)
        trainer.callbacks = in_order(trainer.callbacks + added)
        return trainer

    @staticmethod
    def configure_optimizers(
        lightning_module: Module, optimizer: Optimizer, lr_scheduler: LRScheduler | None = None
    ) -> Any:
        """What the module's hook of this name returns, if the config has an optimizer."""
        if lr_scheduler is None:
            return optimizer
        monitor = {"monitor": lr_scheduler.monitor} if isinstance(lr_scheduler, ReduceLROnPlateau) else {}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": lr_scheduler, **monitor}}

    def _set_configure_optimizers(self) -> None:
        """Replace the module's hook, if the config has an optimizer."""
        parser = self._parser(self.subcommand)
        optimizer = self._unlinked_spec(parser.optimizers)
        scheduler = self._unlinked_spec(parser.lr_schedulers)
        if optimizer is None and scheduler is not None:
            raise ConfigurationError(
                "The config has an lr_scheduler but no optimizer. Add one, or build both in configure_optimizers."
            )
        if optimizer is None:
            return
        if overrides(self.model, "configure_optimizers", ModuleHooks):
            rank_zero_warn(f"The config's optimizer replaces {type(self.model).__name__}.configure_optimizers.")
        # They are built when the Trainer asks: until then the module may have no layers, or not its final ones.
        self.model.configure_optimizers = partial(
            _build_optimizers, self.configure_optimizers, self.model, optimizer, scheduler
        )

    def _unlinked_spec(self, added: dict[str, tuple[Choice, str]]) -> dict[str, Any] | None:
        """The class and the arguments of the one optimizer, or scheduler, that has no `link_to`."""
        given = {key: self._get(self.config_init, key) for key, (_, target) in added.items() if target == AUTOMATIC}
        specs = {key: _spec(added[key][0], value) for key, value in given.items() if value is not None}
        if len(specs) > 1:
            raise ConfigurationError(
                f"Only one of {list(specs)} can be set up for the module. Give each a link_to, and build them in "
                "configure_optimizers with instantiate_class."
            )
        return next(iter(specs.values()), None)

    def _run(self, subcommand: str) -> None:
        if before := getattr(self, f"before_{subcommand}", None):
            before()
        arguments = {key: self._get(self.config_init, key) for key in self._method_arguments[subcommand]}
        if self.datamodule is not None:
            arguments["datamodule"] = self.datamodule
        owner = self if hasattr(self, subcommand) else self.trainer
        getattr(owner, subcommand)(model=self.model, **arguments)
        if after := getattr(self, f"after_{subcommand}", None):
            after()


def instantiate_class(args: Any, init: Mapping[str, Any]) -> Any:
    """Build `{"class_path": ..., "init_args": ...}`. `args` is its first argument, or a tuple of the first ones."""
    cls = pkgutil.resolve_name(class_path(init["class_path"]))
    keywords = {name: value for part in ("init_args", "dict_kwargs") for name, value in (init.get(part) or {}).items()}
    positional = args if isinstance(args, tuple) else (args,)
    return cls(*positional, **quoting.unmarked(keywords))


def _spec(choice: Choice, value: Namespace) -> dict[str, Any]:
    """A section of the config, in the form that `instantiate_class` takes."""
    if isinstance(choice, tuple):
        return value.as_dict()
    # The path may be stored among a module's hyperparameters, so it must be the public one.
    module = "fulmen.cli" if choice is ReduceLROnPlateau else choice.__module__
    return {"class_path": f"{module}.{choice.__qualname__}", "init_args": value.as_dict()}


def _build_optimizers(configure: Any, module: Module, optimizer_spec: dict[str, Any], scheduler_spec: Any) -> Any:
    optimizer = instantiate_class(module.parameters(), optimizer_spec)
    scheduler = None if scheduler_spec is None else instantiate_class(optimizer, scheduler_spec)
    return configure(module, optimizer=optimizer, lr_scheduler=scheduler)


def _is_data(value: Any) -> bool:
    """Whether `value` names nothing to import."""
    if isinstance(value, Namespace | dict):
        items = vars(value) if isinstance(value, Namespace) else value
        return "class_path" not in items and all(map(_is_data, items.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, bool | int | float | str | PurePath | None)


def _with_text_protected(value: Any) -> Any:
    """`value` in a form in which the parser leaves its text alone."""
    if isinstance(value, dict):
        return {key: _with_text_protected(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_text_protected, value))
    return quoting.protected(value) if isinstance(value, str) else value
