"""Prunes weights during training, with torch.nn.utils.prune."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from fulmen.callbacks.averaging import Averaging
from fulmen.callbacks.base import Callback
from fulmen.callbacks.optional import masks
from fulmen.callbacks.optional.masks import Place
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info, require_choice
from fulmen.strategies.common.names import plain_name

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

_METHODS: dict[str, type[prune.BasePruningMethod]] = {
    "l1_unstructured": prune.L1Unstructured,
    "random_unstructured": prune.RandomUnstructured,
    "ln_structured": prune.LnStructured,
    "random_structured": prune.RandomStructured,
}


class ModelPruning(Callback):
    """After each epoch, masks `amount` of the weights that are left: a fraction, or a count.

    `amount`, `apply_pruning` and `use_lottery_ticket_hypothesis` may be functions of the epoch. The last of them puts
    the remaining weights back to their first values, or with `resample_parameters` to new ones.
    """

    PARAMETER_NAMES = ("weight", "bias")
    writes_weights_in = ("on_train_epoch_end", "on_validation_epoch_end", "on_train_end")

    def __init__(
        self,
        pruning_fn: str | type[prune.BasePruningMethod],
        parameters_to_prune: Sequence[Place] = (),
        parameter_names: Sequence[str] | None = None,
        use_global_unstructured: bool = True,
        amount: int | float | Callable[[int], int | float] = 0.5,
        apply_pruning: bool | Callable[[int], bool] = True,
        make_pruning_permanent: bool = True,
        use_lottery_ticket_hypothesis: bool | Callable[[int], bool] = True,
        resample_parameters: bool = False,
        pruning_dim: int | None = None,
        pruning_norm: int | None = None,
        verbose: int = 0,
        prune_on_train_epoch_end: bool = True,
    ) -> None:
        self.pruning_fn, self._method_options = _read_method(pruning_fn, pruning_dim, pruning_norm)
        if use_global_unstructured and getattr(self.pruning_fn, "PRUNING_TYPE", None) != "unstructured":
            raise ConfigurationError(f"{pruning_fn!r} prunes one layer at a time. Give use_global_unstructured=False.")
        if not (callable(amount) or isinstance(amount, int | float)):
            raise ConfigurationError(f"amount={amount!r} is not valid. Give a fraction, a count, or a function.")
        if verbose not in (0, 1, 2):
            raise ConfigurationError(f"verbose={verbose!r} is not valid. Give 0, 1, or 2 for a line for each weight.")
        for name in parameter_names or ():
            require_choice("parameter_names", name, self.PARAMETER_NAMES)
        self.amount = amount
        self._given_parameters = parameters_to_prune
        self._parameters_to_prune = parameters_to_prune
        self._parameter_names = parameter_names or self.PARAMETER_NAMES
        self._use_global_unstructured = use_global_unstructured
        self._apply_pruning = apply_pruning
        self._make_pruning_permanent = make_pruning_permanent
        self._use_lottery_ticket_hypothesis = use_lottery_ticket_hypothesis
        self._resample_parameters = resample_parameters
        self._verbose = verbose
        self._prune_on_train_epoch_end = prune_on_train_epoch_end

        #: The weights to prune. These three dicts are keyed by a weight's name in the module, and the two of tensors
        #: hold whole ones on the host.
        self._places: dict[str, Place] = {}
        self._masks: dict[str, Tensor] = {}
        self._first_values: dict[str, Tensor] = {}
        #: The masks have been taken off the layers, at the end of training.
        self._is_permanent = False
        #: Copies of layers, whose `reset_parameters` draws new values.
        self._templates: dict[nn.Module, nn.Module] = {}

    # Which weights

    def filter_parameters_to_prune(self, parameters_to_prune: Sequence[Place] = ()) -> Sequence[Place]:
        """Override this to prune only some of the pairs of a layer and a parameter's name."""
        return parameters_to_prune

    @staticmethod
    def sanitize_parameters_to_prune(
        pl_module: nn.Module, parameters_to_prune: Sequence[Place] = (), parameter_names: Sequence[str] = ()
    ) -> Sequence[Place]:
        """The given pairs, once they are checked; or else every layer's parameters with these names."""
        layers = [layer for layer in pl_module.modules() if not hasattr(layer, "_orig_mod")]
        if not parameters_to_prune:
            places = [(layer, name) for name in parameter_names or ModelPruning.PARAMETER_NAMES for layer in layers[1:]]
            return [place for place in places if _is_parameter(*place)]
        for place in parameters_to_prune:
            if not (isinstance(place, Sequence) and len(place) == 2 and place[0] in layers and _is_parameter(*place)):
                raise ConfigurationError(
                    f"parameters_to_prune holds {place!r}, which is no parameter of {type(pl_module).__name__}. "
                    "Give pairs such as (module.head, 'weight')."
                )
        return parameters_to_prune

    def _find_parameters(self, pl_module: Module) -> None:
        found = self.sanitize_parameters_to_prune(pl_module, self._given_parameters, self._parameter_names)
        self._parameters_to_prune = self.filter_parameters_to_prune(found)
        paths = {layer: plain_name(path) for path, layer in pl_module.named_modules()}
        places = self._parameters_to_prune
        self._places = {f"{paths[layer]}.{name}".lstrip("."): (layer, name) for layer, name in places}
        for layer, _ in places if self._resample_parameters else ():
            if layer not in self._templates and hasattr(layer, "reset_parameters"):
                self._templates[layer] = copy.deepcopy(layer).to_empty(device="cpu")

    # The run

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit":
            if average := next((other for other in trainer.callbacks if isinstance(other, Averaging)), None):
                raise ConfigurationError(
                    f"The weights that {type(average).__name__} averages would not keep the zeros of ModelPruning. "
                    "Average in one fit, and prune in another."
                )
            self._masks, self._first_values = {}, {}
            self._is_permanent = False
        self._find_parameters(pl_module)
        for layer in dict(self._places.values()):
            trainer.strategy.cleanup.enter_context(layer.register_load_state_dict_pre_hook(masks.match_masks))

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._find_parameters(pl_module)  # `configure_model` may have built layers since.
        if self._use_lottery_ticket_hypothesis and not self._first_values:
            for key, place in self._places.items():
                self._first_values[key] = masks.parameter_at(*place).detach().to("cpu", copy=True)
        # The saved optimizer knows a masked weight as `weight_orig`, unless it was saved after the end of training.
        if not self._is_permanent:
            self._put_masks_on(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._is_permanent:
            self._put_masks_on(trainer)
            self._is_permanent = False

    def _put_masks_on(self, trainer: Trainer) -> None:
        for key, place in self._places.items():
            if key in self._masks:
                prune.custom_from_mask(*place, self._masks[key].to(trainer.strategy.device))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._prune_on_train_epoch_end and trainer.progress.epoch_ended:  # A resume finishes any other epoch.
            self._prune(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._prune_on_train_epoch_end and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._prune(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self._make_pruning_permanent:
            self.make_pruning_permanent(pl_module)
            self._is_permanent = True

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        self.on_train_end(trainer, pl_module)  # That is not called for a resumed run with no epoch left.

    def _prune(self, trainer: Trainer, pl_module: Module) -> None:
        masks.update_masked(pl_module)
        with _drawing_as_first_rank(trainer):
            self._run_pruning(trainer.current_epoch)
        masks.update_masked(pl_module)
        self._masks = {
            key: getattr(layer, f"{name}_mask").to("cpu", torch.bool)
            for key, (layer, name) in self._places.items()
            if masks.is_masked(layer, name)
        }

    def _run_pruning(self, current_epoch: int) -> None:
        amount = _in_epoch(self.amount, current_epoch)
        if amount and _in_epoch(self._apply_pruning, current_epoch):
            self.apply_pruning(amount)
            if _in_epoch(self._use_lottery_ticket_hypothesis, current_epoch):
                self.apply_lottery_ticket_hypothesis()

    def apply_pruning(self, amount: int | float) -> None:
        options = dict(self._method_options)
        if "amount" in inspect.signature(self.pruning_fn).parameters:
            options["amount"] = amount
        if self._use_global_unstructured:
            prune.global_unstructured(self._parameters_to_prune, self.pruning_fn, **options)
        else:
            for place in self._parameters_to_prune:
                self.pruning_fn.apply(*place, **options)
        if self._verbose:
            found = {key: getattr(layer, f"{name}_mask") for key, (layer, name) in self._places.items()}
            counts = {key: (int((mask == 0).sum()), mask.numel()) for key, mask in found.items()}
            total = {"the weights to prune": tuple(map(sum, zip(*counts.values(), strict=True)))}
            for key, (zeros, size) in (total | counts if self._verbose == 2 else total).items():
                rank_zero_info(f"Pruned {zeros:,} of {size:,} ({zeros / size:.1%}) in {key}.")

    @torch.no_grad()
    def apply_lottery_ticket_hypothesis(self) -> None:
        for template in self._templates.values():
            template.reset_parameters()  # type: ignore[operator]
        for key, (layer, name) in self._places.items():
            values = getattr(self._templates[layer], name) if layer in self._templates else self._first_values[key]
            masks.parameter_at(layer, name).copy_(values)

    def make_pruning_permanent(self, module: nn.Module) -> None:
        """Make the masked weights ordinary parameters again, with zeros in them."""
        for place in dict.fromkeys(masks.masked_places(module).values()):
            prune.remove(*place)

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        for key in masks.masked_places(pl_module) if self._make_pruning_permanent else ():
            if f"{key}_orig" in checkpoint["state_dict"]:  # A frozen one may be left out.
                masks.apply_mask(checkpoint["state_dict"], key)

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self._masks, "first_values": self._first_values, "is_permanent": self._is_permanent}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._masks = {key: mask.clone() for key, mask in state_dict["masks"].items()}
        self._first_values = {key: values.clone() for key, values in state_dict["first_values"].items()}
        self._is_permanent = state_dict["is_permanent"]


def _read_method(method: Any, dim: int | None, norm: int | None) -> tuple[type[Any], dict[str, Any]]:
    """The pruning method's class, and its arguments other than the amount."""
    if isinstance(method, type) and issubclass(method, prune.BasePruningMethod):
        return method, {}
    name = method.lower() if isinstance(method, str) else method
    require_choice("pruning_fn", name, _METHODS)
    if name.endswith("_unstructured"):
        return _METHODS[name], {}
    options = {"dim": dim, "n": norm} if name == "ln_structured" else {"dim": dim}
    if None in options.values():
        raise ConfigurationError(f"{name} needs {'pruning_dim' if dim is None else 'pruning_norm'}. Give it a number.")
    return _METHODS[name], options


def _is_parameter(layer: nn.Module, name: str) -> bool:
    return masks.is_masked(layer, name) or isinstance(getattr(layer, name, None), nn.Parameter)


def _in_epoch(setting: Any, epoch: int) -> Any:
    return setting(epoch) if callable(setting) else setting


@contextmanager
def _drawing_as_first_rank(trainer: Trainer) -> Iterator[None]:
    """Random masks and resampled weights must be the same on all ranks."""
    device = trainer.strategy.device
    state = trainer.strategy.broadcast(rng.capture(device))
    with nullcontext() if trainer.is_global_zero else rng.isolated(device):
        rng.restore(state, device)
        yield
