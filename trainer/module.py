"""The Module: what a user's model can ask of the Trainer. The hooks that it can override are in hooks.py."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.callbacks.averages.reading import averaged_state_dict, averages_in
from fulmen.callbacks.summary.example_input import example_input
from fulmen.checkpoints import frozen
from fulmen.checkpoints.io import PathLike, load_checkpoint, read_hparams_file
from fulmen.checkpoints.pickled_hparams import torch_is_told_to_unpickle
from fulmen.hooks import ModuleHooks
from fulmen.hparams import HasHyperparameters, construct, constructor
from fulmen.metrics import metric_objects
from fulmen.metrics.recorder import Metrics
from fulmen.optim.proxy import ModuleOptimizer, unwrap
from fulmen.optim.updater import Updater, clip_gradients
from fulmen.strategies.collectives import require_all_ranks
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.members import with_members
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.processes import all_gather_collection
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

Self = TypeVar("Self", bound="Module")
_NOT_GIVEN: Any = object()


class _RunningCall(Protocol):
    """What a module uses of its Trainer's running call of fit, validate, test or predict."""

    @property
    def metrics(self) -> Metrics: ...

    @property
    def updater(self) -> Updater: ...

    @property
    def is_placed(self) -> bool: ...


class _MeshOfStrategy:
    """Unlike a property, it lets a subclass keep something else under that name."""

    def __get__(self, module: Any, _owner: type | None = None) -> Any:
        trainer = getattr(module, "_trainer", None)
        return None if trainer is None else trainer.strategy.named_mesh


@with_members(
    "fulmen.compat.members.module:ModuleMembers",
    "fabric _device _dtype _current_fx_name _on_before_batch_transfer _apply_batch_transfer_handler _fabric",
    settable="_automatic_optimization _example_input_array _strict_loading",
)
class Module(ModuleHooks, HasHyperparameters):
    """A `torch.nn.Module` that a Trainer can train: define `training_step` and `configure_optimizers`."""

    #: Set to False to call `manual_backward` and step the optimizers yourself.
    automatic_optimization: bool = True
    #: Whether a checkpoint's weights must match the module's exactly.
    strict_loading: bool = True
    #: An input for `forward`, from which the summary learns the layers' shapes.
    example_input_array: Any = None
    #: Under ModelParallelStrategy, torch's mesh with the axes "data_parallel" and "tensor_parallel". Otherwise None.
    device_mesh: Any = _MeshOfStrategy()

    _trainer: Trainer | None = None
    _flags_before_toggle: dict[Tensor, bool] = {}
    __jit_ignored_attributes__ = ["_trainer", "_flags_before_toggle"]
    __jit_unused_properties__ = [
        *("trainer", "logger", "loggers", "global_step", "current_epoch", "global_rank", "local_rank"),
        *("device", "dtype", "on_gpu", "hparams", "hparams_initial"),
        *("fabric", "_device", "_dtype", "_current_fx_name", "_log_hyperparams", "_hparams_name"),
        *("_fabric", "_automatic_optimization", "_example_input_array", "_strict_loading"),
    ]

    # Where the module is

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise RuntimeError(
                f"{type(self).__name__} has no Trainer yet. It gets one in fit, validate, test or predict."
            )
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        for module in self.modules():
            if isinstance(module, Module):
                module._trainer = trainer

    @property
    def logger(self) -> Any:
        return self._trainer.logger if self._trainer else None

    @property
    def loggers(self) -> list[Any]:
        return self._trainer.loggers if self._trainer else []

    @property
    def global_step(self) -> int:
        return self._trainer.global_step if self._trainer else 0

    @property
    def current_epoch(self) -> int:
        return self._trainer.current_epoch if self._trainer else 0

    @property
    def global_rank(self) -> int:
        return self._trainer.global_rank if self._trainer else 0

    @property
    def local_rank(self) -> int:
        return self._trainer.local_rank if self._trainer else 0

    @property
    def device(self) -> torch.device:
        """The device that steps compute on. Outside a run, the device of the first parameter or buffer."""
        call = _running_call(self)
        if call is not None and call.is_placed:
            return self.trainer.strategy.device
        return next((tensor.device for tensor in _tensors_of(self)), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        dtypes = (tensor.dtype for tensor in _tensors_of(self) if tensor.is_floating_point())
        return next(dtypes, torch.get_default_dtype())

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    # Reporting

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Record a number, a one-element tensor or a torchmetrics object. This never communicates.

        `sync_dist`, `metric_attribute` and `enable_graph` are needless: values are always detached, and combined over
        the ranks by name.
        With `rank_zero_only`, only rank 0's value counts.
        """
        if sync_dist_group is not None:
            require_all_ranks(sync_dist_group)
        call = _running_call(self)
        if call is None:
            rank_zero_warn("self.log was called outside fit, validate and test, so nothing is recorded.")
        elif not (rank_zero_only and self.trainer.strategy.mesh.data.rank):
            record = torch.compiler.disable(call.metrics.log) if torch.compiler.is_compiling() else call.metrics.log
            record(name, value, (prog_bar, logger, on_step, on_epoch, reduce_fx, add_dataloader_idx), batch_size)

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """`log` for each item of a dict or a torchmetrics MetricCollection, with the same options."""
        for name, value in metric_objects.items(dictionary):
            self.log(name, value, *args, **kwargs)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first process only, without breaking the progress bar."""
        (self._trainer.print if self._trainer else print)(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor, array or number in `data` from all ranks, as `(ranks, ...)`. On one process it keeps its shape.

        If the ranks hold different numbers of rows, the result is `(1, all rows, ...)`.
        """
        require_all_ranks(group)
        trainer = self.trainer
        device = trainer.strategy.device if trainer.world_size > 1 else self.device
        return all_gather_collection(trainer.strategy, data, device, trainer.is_filler_batch, sync_grads)

    # Manual optimization

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or a list if there are several. Only the wrapped form counts steps and scales the loss."""
        call = _running_call(self)
        optimizers: list[Any] = self.trainer.optimizers
        if use_pl_optimizer and call is not None:
            is_automatic = self.trainer.lightning_module.automatic_optimization  # This module may be a part of it.
            step = call.updater.step_with_closure if is_automatic else call.updater.manual_step
            optimizers = [ModuleOptimizer(optimizer, step, self.toggled_optimizer) for optimizer in optimizers]
        elif use_pl_optimizer:
            optimizers = [ModuleOptimizer(optimizer, toggled=self.toggled_optimizer) for optimizer in optimizers]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def lr_schedulers(self) -> Any:
        """The scheduler, a list if there are several, or None."""
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`loss.backward(...)`, with loss scaling and with the gradients averaged over the ranks."""
        call = _running_call(self)
        if call is None or self.trainer.lightning_module.automatic_optimization:
            raise ConfigurationError("manual_backward works during fit, with self.automatic_optimization = False.")
        call.updater.manual_backward(loss, *args, **kwargs)

    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> Tensor | None:
        """Clip by the global "norm", which is returned, or by "value". The defaults are the Trainer's settings."""
        trainer = self.trainer
        limit = trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        algorithm = gradient_clip_algorithm or trainer.gradient_clip_algorithm or "norm"
        require_choice("gradient_clip_algorithm", algorithm, ["norm", "value"])
        if not limit:
            return None
        return clip_gradients(trainer.strategy, unwrap(optimizer), limit, algorithm)

    def toggle_optimizer(self, optimizer: Optimizer) -> None:
        """Freeze the parameters that only other optimizers train, until `untoggle_optimizer`."""
        self.untoggle_optimizer(optimizer)
        kept = set(parameters_of(optimizer))
        trained = [parameter for other in self.trainer.optimizers for parameter in parameters_of(other)]
        others = [parameter for parameter in trained if parameter not in kept]
        self._flags_before_toggle = {parameter: parameter.requires_grad for parameter in others}
        for parameter in others:
            parameter.requires_grad_(False)

    def untoggle_optimizer(self, optimizer: Optimizer) -> None:
        """Undo the last `toggle_optimizer`."""
        for parameter, flag in self._flags_before_toggle.items():
            parameter.requires_grad_(flag)
        self._flags_before_toggle = {}

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    def freeze(self: Self) -> Self:
        """Stop all gradients and switch to evaluation mode."""
        return self.requires_grad_(False).eval()

    def unfreeze(self: Self) -> Self:
        """Allow all gradients and switch to training mode."""
        return self.requires_grad_(True).train()

    # Saving and loading

    @constructor
    def load_from_checkpoint(
        cls: type[Self],
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        ema: Any = _NOT_GIVEN,
        **kwargs: Any,
    ) -> Self:
        """Build the module from a checkpoint's hyperparameters, which `kwargs` override, and load its weights.

        The module is on the CPU, unless `map_location` sends the CPU's tensors elsewhere. `ema=True`, or the name of
        an EMA callback, loads the averaged weights.
        """
        if weights_only is None and cls.pickles_hparams and torch_is_told_to_unpickle():
            weights_only = False
        checkpoint = load_checkpoint(checkpoint_path, weights_only=weights_only)
        means_average = (ema is True or isinstance(ema, str)) and averages_in(checkpoint)
        if ema is not _NOT_GIVEN and not means_average and "ema" in inspect.signature(cls.__init__).parameters:
            kwargs["ema"] = ema  # It is the module's own hyperparameter, as it would be in Lightning.
        elif ema not in (_NOT_GIVEN, None, False):
            checkpoint["state_dict"] = averaged_state_dict(checkpoint, None if ema is True else ema)
        saved = read_hparams_file(hparams_file) if hparams_file else checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
        module = construct(cls, saved, checkpoint, "", kwargs)
        if unstored := set(checkpoint.get("fulmen", {}).get("unstored_hparams", [])) - kwargs.keys() - saved.keys():
            rank_zero_warn(f"The checkpoint could not hold {sorted(unstored)}. Pass them, or they take their defaults.")
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = {**saved, **kwargs}  # As in Lightning, the hook sees both.
        module.configure_model()
        module.on_load_checkpoint(checkpoint)
        strict = module.strict_loading if strict is None else strict
        missing, unexpected = frozen.load_whole_weights(module, checkpoint, strict, checkpoint_path)
        if missing or unexpected:
            rank_zero_warn(f"Not in the checkpoint: {missing}. Not in the module: {unexpected}.")
        return module.to(_target_device(map_location))

    def to_onnx(self, file_path: Any = None, input_sample: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`torch.onnx.export` in evaluation mode, on `input_sample` or `example_input_array`."""
        sample = self.example_input_array if input_sample is None else input_sample
        if sample is None:
            raise ConfigurationError("to_onnx needs an input. Pass input_sample, or set self.example_input_array.")
        replica = _copy_for_export(self)
        with torch.no_grad():
            return torch.onnx.export(replica, example_input(self, sample), file_path, *args, **kwargs)

    def to_torchscript(
        self, file_path: PathLike | None = None, method: str = "script", example_inputs: Any = None, **options: Any
    ) -> Any:
        """A TorchScript copy in evaluation mode, by "script" or "trace". It is saved too, if there is a `file_path`."""
        require_choice("method", method, ["script", "trace"])
        if not hasattr(torch.jit, method):
            raise NotImplementedError(f"torch {torch.__version__} has no TorchScript. Use torch.export, or to_onnx.")
        inputs = self.example_input_array if example_inputs is None else example_inputs
        if method == "trace" and inputs is None:
            raise ConfigurationError("Tracing needs an input. Pass example_inputs, or set self.example_input_array.")
        replica = _copy_for_export(self)
        for module in replica.modules():
            if isinstance(module, Module):
                module._trainer = False  # type: ignore[assignment]  # TorchScript reads `trainer`, which None refuses.
        if method == "trace":
            exported = torch.jit.trace(replica, example_input(self, inputs), **options)
        else:
            exported = torch.jit.script(replica, **options)
        if file_path is not None:
            torch.jit.save(exported, file_path)
        return exported

    def to_tensorrt(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Fulmen has no to_tensorrt. Use torch_tensorrt.compile(module, ...).")

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, such as a teacher or an average, must not drag the Trainer along.
        return {**super().__getstate__(), "_trainer": None}


# These are no methods, so that a subclass is free to use any private name.
def _running_call(module: Module) -> _RunningCall | None:
    return module._trainer._session if module._trainer else None


def _tensors_of(module: Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _copy_for_export(module: Module) -> Module:
    """In evaluation mode. What a step has left in an attribute is detached, since torch copies no graph."""
    kept = leaves([vars(layer) for layer in module.modules()], Tensor)
    return copy.deepcopy(module, {id(tensor): tensor.detach() for tensor in kept if not tensor.is_leaf}).eval()


def _target_device(map_location: Any) -> torch.device:
    if callable(map_location):
        moved = map_location(torch.UntypedStorage(0), "cpu")
        map_location = None if moved is None else moved.device
    elif isinstance(map_location, Mapping):
        map_location = map_location.get("cpu")
    return torch.device("cpu" if map_location is None else map_location)
