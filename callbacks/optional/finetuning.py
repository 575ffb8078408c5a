"""Freezes layers before training, and brings them into the optimizer in later epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, require_int
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import BatchNorm

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: A layer, or any nesting of lists of layers.
Layers = nn.Module | Iterable[Any]


class BaseFinetuning(Callback):
    """Define `freeze_before_training` and `finetune_function`. The static methods help to write them."""

    writes_weights_in = ("on_train_epoch_start",)

    #: For each optimizer, its groups with names in place of parameters, as Lightning's checkpoints have them.
    _internal_optimizer_metadata: dict[int, list[dict[str, Any]]] = {}
    #: For each BatchNorm layer, whether it updates its statistics. None in a checkpoint of Lightning's.
    _tracks_statistics: dict[str, bool] | None = {}

    def freeze_before_training(self, pl_module: Module) -> None:
        """Before the optimizers are built."""
        raise NotImplementedError(f"Define freeze_before_training in {type(self).__name__}.")

    def finetune_function(self, pl_module: Module, epoch: int, optimizer: Optimizer) -> None:
        """At the start of each epoch, for each optimizer."""
        raise NotImplementedError(f"Define finetune_function in {type(self).__name__}.")

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            self.freeze_before_training(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        """A resume puts back the added groups and `requires_grad` by itself. This does the rest."""
        if not trainer.is_resumed:
            return
        if self._tracks_statistics is None:
            self._add_groups_of_lightning(trainer, pl_module)
            return
        for name, layer in _batch_norms(pl_module).items():
            layer.track_running_stats = self._tracks_statistics.get(name, layer.track_running_stats)

    def _add_groups_of_lightning(self, trainer: Trainer, pl_module: Module) -> None:
        for index, optimizer in enumerate(trainer.optimizers):
            for group in self._internal_optimizer_metadata.get(index, [])[len(optimizer.param_groups) :]:
                parameters = [pl_module.get_parameter(name).requires_grad_() for name in group["params"]]
                optimizer.add_param_group({**group, "params": parameters})

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        for optimizer in trainer.optimizers:
            self.finetune_function(pl_module, trainer.current_epoch, optimizer)
        names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in pl_module.named_parameters()}
        self._internal_optimizer_metadata = {
            index: [{**group, "params": list(map(names.get, group["params"]))} for group in optimizer.param_groups]
            for index, optimizer in enumerate(trainer.optimizers)
        }
        self._tracks_statistics = {name: layer.track_running_stats for name, layer in _batch_norms(pl_module).items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "internal_optimizer_metadata": self._internal_optimizer_metadata,
            "tracks_statistics": self._tracks_statistics,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._internal_optimizer_metadata = state_dict.get("internal_optimizer_metadata", {})
        self._tracks_statistics = state_dict.get("tracks_statistics")

    @staticmethod
    def flatten_modules(modules: Layers) -> list[nn.Module]:
        """The layers inside that have no sub-layers, or have parameters of their own."""
        if not isinstance(modules, nn.Module):
            return list(dict.fromkeys(layer for part in modules for layer in BaseFinetuning.flatten_modules(part)))
        return [layer for layer in modules.modules() if list(layer.parameters(False)) or not list(layer.children())]

    @staticmethod
    def filter_params(modules: Layers, train_bn: bool = True, requires_grad: bool = True) -> Iterator[Tensor]:
        """The parameters with this `requires_grad`. Those of BatchNorm layers only with `train_bn`."""
        for layer in BaseFinetuning.flatten_modules(modules):
            if train_bn or not isinstance(layer, BatchNorm):
                yield from (weight for weight in layer.parameters(False) if weight.requires_grad == requires_grad)

    @staticmethod
    def make_trainable(modules: Layers) -> None:
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, True)

    @staticmethod
    def freeze_module(module: nn.Module) -> None:
        """This layer alone, without its sub-layers."""
        _set_trainable(module, False)

    @staticmethod
    def freeze(modules: Layers, train_bn: bool = True) -> None:
        """With `train_bn`, BatchNorm layers are trained all the same."""
        for layer in BaseFinetuning.flatten_modules(modules):
            _set_trainable(layer, train_bn and isinstance(layer, BatchNorm))

    @staticmethod
    def filter_on_optimizer(optimizer: Optimizer, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of `params` that the optimizer does not have yet."""
        known, given = set(parameters_of(optimizer)), list(dict.fromkeys(params))
        new = [parameter for parameter in given if parameter not in known]
        if len(new) < len(given):
            rank_zero_warn(
                f"{len(given) - len(new)} of the parameters to unfreeze are in the optimizer already, and keep the "
                "learning rate of their group. To avoid that, build the optimizer from those that require gradients."
            )
        return new

    @staticmethod
    def unfreeze_and_add_param_group(
        modules: Layers,
        optimizer: Optimizer,
        lr: float | None = None,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
    ) -> None:
        """Train these layers in a new group: at `lr`, or else at the first group's rate over `initial_denom_lr`."""
        layers = BaseFinetuning.flatten_modules(modules)
        BaseFinetuning.make_trainable(layers)
        if parameters := BaseFinetuning.filter_on_optimizer(optimizer, BaseFinetuning.filter_params(layers, train_bn)):
            rate = optimizer.param_groups[0]["lr"] / initial_denom_lr if lr is None else float(lr)
            optimizer.add_param_group({"params": parameters, "lr": rate})


def multiplicative(epoch: int) -> float:
    """The backbone's rate doubles in every epoch."""
    return 2.0


class BackboneFinetuning(BaseFinetuning):
    """Freezes `pl_module.backbone`, apart from its BatchNorm layers, until `unfreeze_backbone_at_epoch`.

    Its rate begins at `backbone_initial_lr`, or else at `backbone_initial_ratio_lr` times the first group's. Each later
    epoch multiplies it by `lambda_func(epoch + 1)`; with `should_align`, up to the first group's rate.
    """

    def __init__(
        self,
        unfreeze_backbone_at_epoch: int = 10,
        lambda_func: Callable[[int], float] = multiplicative,
        backbone_initial_ratio_lr: float = 0.1,
        backbone_initial_lr: float | None = None,
        should_align: bool = True,
        initial_denom_lr: float = 10.0,
        train_bn: bool = True,
        verbose: bool = False,
        rounding: int = 12,
    ) -> None:
        require_int("unfreeze_backbone_at_epoch", unfreeze_backbone_at_epoch, 0)
        self.unfreeze_backbone_at_epoch = unfreeze_backbone_at_epoch
        self.lambda_func = lambda_func
        self.backbone_initial_ratio_lr = backbone_initial_ratio_lr
        self.backbone_initial_lr = backbone_initial_lr
        self.should_align = should_align
        self.initial_denom_lr = initial_denom_lr
        self.train_bn = train_bn
        self.verbose = verbose
        self.rounding = rounding
        self.previous_backbone_lr: float | None = None

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # A second fit has a new optimizer, which lacks the backbone.
            self.previous_backbone_lr = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "previous_backbone_lr": self.previous_backbone_lr}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.previous_backbone_lr = state_dict["previous_backbone_lr"]

    def freeze_before_training(self, pl_module: Module) -> None:
        self.freeze(_backbone_of(pl_module))

    def finetune_function(self, pl_module: Module, epoch: int, optimizer: Optimizer) -> None:
        if epoch < self.unfreeze_backbone_at_epoch:
            return
        head_rate = optimizer.param_groups[0]["lr"]
        if epoch == self.unfreeze_backbone_at_epoch or self.previous_backbone_lr is None:
            rate = self.backbone_initial_lr
            rate = head_rate * self.backbone_initial_ratio_lr if rate is None else rate
            backbone = _backbone_of(pl_module)
            self.unfreeze_and_add_param_group(backbone, optimizer, rate, self.initial_denom_lr, self.train_bn)
        else:
            rate = self.previous_backbone_lr * self.lambda_func(epoch + 1)
            rate = optimizer.param_groups[-1]["lr"] = min(rate, head_rate) if self.should_align else rate
        self.previous_backbone_lr = rate
        if self.verbose:
            rates = (round(float(value), self.rounding) for value in (rate, head_rate))
            rank_zero_info("The backbone's learning rate is %s, and the first group's %s.", *rates)


def _set_trainable(layer: nn.Module, is_trainable: bool) -> None:
    if isinstance(layer, BatchNorm):
        layer.track_running_stats = is_trainable
    for parameter in layer.parameters(recurse=False):
        parameter.requires_grad_(is_trainable)


def _batch_norms(module: nn.Module) -> dict[str, BatchNorm]:
    return {plain_name(name): layer for name, layer in module.named_modules() if isinstance(layer, BatchNorm)}


def _backbone_of(module: nn.Module) -> nn.Module:
    backbone = getattr(module, "backbone", None)
    if not isinstance(backbone, nn.Module):
        raise ConfigurationError(
            f"BackboneFinetuning needs a layer called `backbone`. Assign it in {type(module).__name__}.__init__."
        )
    return backbone
