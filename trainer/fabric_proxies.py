"""What Fabric hands back for a model, an optimizer and a loader: the object itself, with one or two calls rerouted."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from fulmen import randomness
from fulmen.feed import not_exact
from fulmen.lockstep import Lockstep
from fulmen.strategies import Strategy
from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.hardware import move_to_device
from fulmen.stream import Round, Stream

if TYPE_CHECKING:
    from fulmen.fabric_state import Models


class Misfits(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class _Proxy:
    """Attributes, names and `isinstance` are the inner object's, and a copy or a pickle is one of that object."""

    _inner: Any
    _route: Callable[..., Any]
    _models: Models

    def __init__(self, inner: Any, route: Callable[..., Any], models: Models) -> None:
        vars(self).update(_inner=inner, _route=route, _models=models)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unwrap, (self._inner,)


def unwrap(value: Any) -> Any:
    return value._inner if issubclass(type(value), _Proxy) else value


class FabricModule(_Proxy):
    """Calling it, or a method that its class adds to `nn.Module`, is a step of the strategy."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._route(self._inner, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._inner, name, self._inner) if name == "module" else getattr(self._inner, name)
        if name != "forward" and not inspect.ismethod(value):
            return value
        is_step = name == "forward" or not hasattr(nn.Module, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = self._route(value, args, kwargs) if is_step else value(*args, **kwargs)
            return self if result is self._inner else result  # as after `model = model.eval()`

        call.__wrapped__ = value  # type: ignore[attr-defined]
        return call

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The whole weights. With arguments, as a parent module gives them, it is the original's method."""
        return self._inner.state_dict(*args, **kwargs) if args or kwargs else self._models.whole_state(self._inner)

    def load_state_dict(self, state_dict: Any, strict: bool = True, **kwargs: Any) -> Any:
        if any(kwargs.values()) or type(self._inner).load_state_dict is not nn.Module.load_state_dict:
            return self._inner.load_state_dict(state_dict, strict, **kwargs)
        return self._models.load_state(self._inner, state_dict, strict)

    def mark_forward_method(self, method: Any) -> None:
        """Lightning needs this before a method other than `forward` computes. Here it only checks the name."""
        if isinstance(method, str):
            getattr(self._inner, method)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __bool__(self) -> bool:
        return True


class FabricOptimizer(_Proxy):
    @property
    def optimizer(self) -> Any:
        return self._inner

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._route(self._inner, closure, options)

    def state_dict(self) -> Any:
        return self._models.whole_state(self._inner)

    def load_state_dict(self, state_dict: Any) -> None:
        self._models.load_state(self._inner, state_dict, strict=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step":  # a scheduler wraps the method that it finds, and the inner one must not lead back here
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


class Batches:
    """What a Fabric knows of the batch at hand: its size, and whether it is a filler."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        #: The weight of the newest batch of each running loop, the innermost last.
        self.weights: dict[object, float] = {}
        #: The loop that began or gave a batch last. It may have ended since.
        self.latest: object = None
        self.draws_alike = False
        self._at_forward: float | None = None

    @property
    def is_filler(self) -> bool:
        return self._newest() == 0

    @property
    def is_left_out(self) -> bool:
        """Of collectives. What follows an inner loop, such as a validation, is about that loop's real batches."""
        return self.weights.get(self.latest) == 0

    def _newest(self) -> float:
        return next(reversed(self.weights.values()), 1.0)

    def note_forward(self) -> None:
        """A loop may fetch its next batch between the forward and the backward pass."""
        self.separate_random_states()
        if torch.is_grad_enabled():
            self._at_forward = self._newest()

    def take_weight(self, num_items: float | Tensor | None) -> float:
        weight, self._at_forward = self._newest() if self._at_forward is None else self._at_forward, None
        if num_items is not None and not 0 <= float(num_items) < math.inf:
            raise ConfigurationError(
                f"num_items={num_items} is not valid. Give the count that the loss is a mean over."
            )
        return weight if num_items is None or not weight else float(num_items)

    def compare_random_states(self) -> None:
        self.draws_alike = randomness.is_shared(self.strategy.group, self.strategy.device)

    def separate_random_states(self) -> None:
        """Only when the loop begins: until then the script may split its data, which all ranks must do alike."""
        if self.draws_alike:
            randomness.separate_ranks(self.strategy.group, self.strategy.device)
            self.draws_alike = False


class FabricLoader(_Proxy):
    """Each pass is an epoch of the Trainer's stream. A rank out of data gets a filler only if the loop communicates."""

    def __init__(self, loader: Any, batches: Batches, split: bool, moves: bool) -> None:
        self._place: dict[str, int]
        stream = Stream(loader, "train_dataloader", 1.0, batches.strategy.group, split=split)
        place = {"epoch": 0, "position": 0, "start": 0}
        vars(self).update(_inner=loader, _batches=batches, _stream=stream, _moves=moves, _place=place)

    def __len__(self) -> int:
        if self._stream.length == math.inf:
            raise TypeError("This loader has no length.")
        return self._stream.length

    def __iter__(self) -> Iterator[Any]:
        place, batches, strategy, loop = self._place, self._batches, self._batches.strategy, object()
        epoch, start = place["epoch"], place["start"]
        place.update(epoch=epoch + 1, position=start, start=0)
        batches.latest = loop
        batches.separate_random_states()
        with randomness.isolated(strategy.device) if start else nullcontext():
            rounds: Iterator[Round] = self._stream.rounds(epoch, start)
        lockstep = Lockstep(strategy.group, always=False)
        try:
            for turn in rounds:
                place["position"] += turn.advance
                if lockstep.begin(turn):
                    batches.weights.pop(loop, None)
                    batches.latest, batches.weights[loop] = loop, (turn.size or 1) if turn.has_data else 0
                    yield move_to_device(turn.batch, strategy.device) if self._moves else turn.batch
                lockstep.end()
        finally:
            batches.weights.pop(loop, None)
            place["position"] = 0

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, and each rank's random state. Every rank must call this."""
        strategy, position = self._batches.strategy, self._place["position"] or self._place["start"]
        own = {
            "random": randomness.capture(strategy.device),
            "feeds": [feed.state_dict() for feed in self._stream.feeds],
        }
        return {
            "epoch": self._place["epoch"] - bool(self._place["position"]),
            "position": position,
            "draws_alike": self._batches.draws_alike,
            "ranks": strategy.group.gather(own, "fabric.save"),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        strategy, ranks = self._batches.strategy, saved["ranks"]
        is_same_world = len(ranks) == strategy.group.size
        if not (is_same_world or self._stream.is_dealt):
            not_exact("the loader is not dealt out, and the number of processes has changed")
        own = ranks[strategy.group.rank if is_same_world else 0]
        self._place.update(epoch=saved["epoch"], position=0, start=saved["position"])
        for feed, state in zip(self._stream.feeds, own["feeds"], strict=True):
            feed.resume_epoch(state) if saved["position"] else feed.resume_before_epoch(state)
        randomness.restore(own["random"], strategy.device)
        self._batches.draws_alike = saved["draws_alike"] or not is_same_world
