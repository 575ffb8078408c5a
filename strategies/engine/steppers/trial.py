"""Finding out whether an optimizer can be split among owners, by stepping small copies of it: whole, and split."""

import copy
import inspect
import io
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common import rng
from fulmen.strategies.common.optimizer_contents import OptimizerContents, describe, swapped_everywhere
from fulmen.strategies.common.optimizers import Behaviour, Method, needs_closure, parameters_of
from fulmen.strategies.common.user_code import accepts, is_user_code
from fulmen.strategies.engine.steppers.methods import OwnMethods, with_inner_optimizers

#: The size of the gradients at each step. They range widely, so that a threshold, as in clipping, is crossed.
_GRADIENT_SCALES = (1e-2, 1.0, 1e-3, 1e2, 1e-1, 10.0, 1e-2)
_MAX_LENGTH = 8
#: This many tensors are stepped at each end of a group.
_TENSORS_AT_EACH_END = 4
_PLAIN_VALUES = (type(None), bool, int, float, complex, str, bytes, type, torch.dtype, torch.device)
#: Their optimizers are made to step shards. A trial cannot copy their compiled code, or misreads their step counts.
_KNOWN_MODULES = ("deepspeed.ops.adam.cpu_adam", "deepspeed.ops.adam.fused_adam")
_AT_ONCE = "looks at all parameters at once"


def find_behaviour(optimizer: Optimizer, device: torch.device) -> Behaviour:
    """This changes neither the optimizer nor the random state. torch's own optimizers are known, and not tried."""
    if needs_closure(optimizer):
        return Behaviour(_AT_ONCE)
    is_known = not is_user_code(type(optimizer)) or type(optimizer).__module__ in _KNOWN_MODULES
    if is_known or not parameters_of(optimizer):
        return Behaviour()
    is_vouched_for = getattr(optimizer, "treats_tensors_alone", False) is True
    with _trying(device):
        try:
            whole = _StandIn(optimizer, device)
            draws = whole.take_steps()
            reason = "draws random numbers" if draws else _reason_in_contents(whole)
            has_plain_state, writers = whole.has_plain_state(), whole.call_methods()
            reason = reason or _reason_in_results(optimizer, whole, writers, device)
            repeatable = tuple(method for method in writers if method[1] == "train" and whole.is_repeatable(method))
        except Exception as error:  # it is the user's code, on tensors that it was not built for
            return Behaviour(None if is_vouched_for else f"could not be tried on a small copy ({error!r:.120})")
    return Behaviour(reason) if reason and not is_vouched_for else Behaviour(None, has_plain_state, writers, repeatable)


def treats_elements_alone(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether it can step a slice: another gradient for one element changes no other element's steps."""
    behaviour = find_behaviour(optimizer, device)
    if behaviour.needs_whole_model or not behaviour.has_plain_state:
        return False
    with _trying(device):
        try:
            stand_ins = _StandIn(optimizer, device), _StandIn(optimizer, device, outlier=-30.0)
            for stand_in in stand_ins:
                stand_in.take_steps()
        except Exception:  # it is the user's code, on tensors that it was not built for
            return False
    usual, changed = ([weight.detach().flatten()[1:] for weight in stand_in.weights] for stand_in in stand_ins)
    return _is_same(usual, changed)


@contextmanager
def _trying(device: torch.device) -> Iterator[None]:
    with (
        rng.isolated(device),
        warnings.catch_warnings(),
        redirect_stdout(io.StringIO()),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        yield


def _reason_in_contents(whole: "_StandIn") -> str | None:
    if loose := whole.contents().loose_paths():
        return f"keeps tensors in {describe(loose[0])!r}, which is not keyed by parameter"
    for inner in with_inner_optimizers(whole.optimizer):
        methods = OwnMethods(type(inner))
        for name in methods.reaching_weights():
            if methods.is_generator(name) or not methods.takes_no_arguments(name):
                return f"may use the state of all parameters in {name}()"
    return None


def _reason_in_results(
    optimizer: Optimizer, whole: "_StandIn", writers: Collection[Method], device: torch.device
) -> str | None:
    for owned in (whole.sample[::2], whole.sample[1::2], []):
        part = _StandIn(optimizer, device, owned)
        try:
            part.take_steps()
        except Exception:
            return _AT_ONCE
        part.call_methods(writers)
        for (index, name), result in whole.results.items():
            if (index, name) not in writers and not _is_same(result, part.results[index, name]):
                return f"uses the state of all parameters in {name}()"
        if not _is_same(part.outcome(owned), whole.outcome(owned)):
            return _AT_ONCE
    return None


class _Unavailable:
    """Takes the place of an object through which a copy could reach the user's weights. Any use of it raises."""


class _StandIn:
    """A copy of an optimizer, in which no dimension of a tensor is longer than a few elements.

    It acts as one process does, or as the owner of the weights at the positions `owned`.
    """

    def __init__(
        self, optimizer: Optimizer, device: torch.device, owned: list[int] | None = None, outlier: float = 1.0
    ) -> None:
        #: The first element of each gradient is multiplied by it.
        self._outlier = outlier
        self._generator = torch.Generator().manual_seed(0)
        self._device = device
        originals = parameters_of(optimizer)
        self.weights: list[Tensor] = [nn.Parameter(self._noise(parameter, 0.02)) for parameter in originals]
        self.optimizer = _small_copy(optimizer, dict(zip(originals, self.weights, strict=True)), device)
        #: What each method that is meant for the user has returned.
        self.results: dict[Method, Any] = {}
        #: The positions of the weights that anyone steps.
        self.sample: list[int] = []
        start = 0
        for group in self.optimizer.param_groups:
            positions = [start + index for index in range(len(group["params"]))]
            start += len(positions)
            self.sample += sorted({*positions[:_TENSORS_AT_EACH_END], *positions[-_TENSORS_AT_EACH_END:]})
            if group.get("lr") == 0:  # a warm-up begins there
                group["lr"] = group.get("initial_lr") or 1e-3
        self._is_whole = owned is None
        self._stepped = self.sample if owned is None else owned
        stepped = set(self._stepped)
        self._left_out = {weight: None for position, weight in enumerate(self.weights) if position not in stepped}
        contents = self.contents()
        for position in set(self.sample) - stepped:
            contents.drop_state(self.weights[position])

    def contents(self) -> OptimizerContents:
        return OptimizerContents(self.optimizer, self.weights)

    def take_steps(self) -> bool:
        """Returns whether anything was drawn."""
        optimizer = self.optimizer
        random_state = rng.capture(self._device)
        with swapped_everywhere(optimizer, self._left_out):
            for inner in with_inner_optimizers(optimizer):
                if callable(getattr(inner, "train", None)):  # a schedule-free optimizer steps only in this mode
                    inner.train()
            for scale in _GRADIENT_SCALES:
                noise = {position: self._noise(self.weights[position], scale) for position in self.sample}
                for gradient in noise.values():
                    gradient.view(-1)[:1] *= self._outlier
                closure = partial(self._set_gradients, {position: noise[position] for position in self._stepped})
                closure()
                # An owner has no closure, so one that is called at another point, or again, makes a difference.
                if self._is_whole and accepts(optimizer.step, 0, "closure"):
                    optimizer.step(closure=closure)
                else:
                    optimizer.step()
        return not _is_same(random_state, rng.capture(self._device))

    def call_methods(self, writers: Collection[Method] = ()) -> tuple[Method, ...]:
        """Returns those that wrote. Each is called twice, because one may only undo another, as `train` does."""
        calls = [
            ((index, name), getattr(inner, name), methods.is_helper(name))
            for index, inner in enumerate(with_inner_optimizers(self.optimizer))
            for methods in [OwnMethods(type(inner))]
            for name in methods.reaching_weights()
            if methods.takes_no_arguments(name)
        ]
        wrote = set()
        for method, call, is_helper in calls * 2:
            before = self._move_weights()
            with swapped_everywhere(self.optimizer, self._left_out if method in writers else {}):
                try:
                    result = call()
                except Exception as error:
                    result = type(error)
            if not is_helper:
                self.results[method] = result
            if not _is_same(before, self.weights):
                wrote.add(method)
        return tuple(sorted(wrote))

    def is_repeatable(self, method: Method) -> bool:
        """Whether a second call leaves the weights alone."""
        index, name = method
        call = getattr(with_inner_optimizers(self.optimizer)[index], name)
        call()
        before = self._move_weights()
        call()
        return _is_same(before, self.weights)

    def _move_weights(self) -> list[Tensor]:
        """So that no two sets of weights are equal by chance. Returns copies of the new ones."""
        for position in self.sample:
            self.weights[position].data.add_(self._noise(self.weights[position], 0.02))
        return [weight.detach().clone() for weight in self.weights]

    def outcome(self, positions: list[int]) -> list[Any]:
        """These weights, their state, and all that belongs to no weight."""
        contents, weights = self.contents(), [self.weights[position] for position in positions]
        shared = {
            path: value for path, value in contents.other_values().items() if isinstance(value, Tensor | float | int)
        }
        return [weights, [contents.state_of(weight) for weight in weights], shared]

    def has_plain_state(self) -> bool:
        try:
            return len(self.contents().tables) <= 1 and self.optimizer.state_dict().keys() == {"state", "param_groups"}
        except Exception:
            return False

    def _noise(self, like: Tensor, scale: float) -> Tensor:
        shape = [min(length, _MAX_LENGTH) for length in like.shape]
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self._device, like.dtype if _is_real_or_complex(like) else torch.float32)

    @torch.no_grad()
    def _set_gradients(self, noise: dict[int, Tensor]) -> Tensor:
        for position, values in noise.items():
            self.weights[position].grad = values + self.weights[position]
        return torch.ones((), device=self._device)


def _is_real_or_complex(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _small_copy(optimizer: Optimizer, weights: dict[Tensor, Any], device: torch.device) -> Any:
    """A deep copy, but by attributes: torch's `__getstate__` drops those that a subclass adds."""
    contents = OptimizerContents(optimizer)
    copies: dict[int, Any] = {id(value): object.__new__(type(value)) for value in contents.objects}
    copies |= {id(parameter): weight for parameter, weight in weights.items()}

    def substitute(value: Any) -> None:
        if id(value) in copies:
            return
        if isinstance(value, Tensor) and value.untyped_storage().device.type == "meta":  # as in the planner
            shape = [min(length, _MAX_LENGTH) for length in value.shape]
            copies[id(value)] = torch.zeros(shape, dtype=value.dtype, device=device)
        elif isinstance(value, Tensor):
            corner = value.detach()[tuple(slice(_MAX_LENGTH) for _ in value.shape)]
            copies[id(value)] = corner.to(device if value.dim() else value.device, copy=True)
        elif isinstance(value, dict | list | tuple | deque):
            for item in value.values() if isinstance(value, dict) else value:
                substitute(item)
        elif _may_reach_weights(value, weights, copies):
            copies[id(value)] = _Unavailable()

    for value in (*contents.tables.values(), *contents.other_values().values()):
        substitute(value)
    for value in contents.objects:
        vars(copies[id(value)]).update(
            {
                name: type(attribute)() if _holds_hooks(name, attribute) else copy.deepcopy(attribute, copies)
                for name, attribute in vars(value).items()
                # A scheduler's wrapper of `step` leads to the original.
                if not (inspect.isfunction(getattr(type(value), name, None)) and _is_patch(attribute))
            }
        )
    small = copies[id(optimizer)]
    OptimizerContents(small, [*weights, *weights.values()]).rebind(weights)  # ids are copied as they are
    return small


def _holds_hooks(name: str, attribute: Any) -> bool:
    return name.endswith("_hooks") and isinstance(attribute, dict | list)


def _is_patch(attribute: Any) -> bool:
    return not isinstance(attribute, MethodType) or attribute.__func__.__closure__ is not None


def _may_reach_weights(value: Any, weights: dict[Tensor, Any], copies: dict[int, Any]) -> bool:
    if isinstance(value, nn.Module):
        return any(parameter in weights for parameter in value.parameters())
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return not all(isinstance(item, (*_PLAIN_VALUES, FunctionType)) for item in captured)
    if isinstance(value, MethodType):
        return id(value.__self__) not in copies
    return type(value).__module__.startswith("fulmen")


def _is_same(first: Any, second: Any) -> bool:
    """To the last bit, so NaN is never the same. Objects without a known comparison count as equal."""
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and torch.equal(first, second)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return bool(first == second) if isinstance(first, _PLAIN_VALUES) else True
