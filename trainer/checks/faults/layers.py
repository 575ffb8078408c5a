"""Where in the model a replayed step first has a value that is not finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.engine.shards import local_tensor

_STEP = "training_step"
_MASKED = frozenset({"-inf"})


class Call(NamedTuple):
    """One call of a layer, with the kinds of non-finite values that went in and came out."""

    layer: str
    inputs: frozenset[str]
    outputs: frozenset[str]


@dataclass
class Trace:
    """What one replay has shown on this rank."""

    #: In the order in which they returned.
    calls: list[Call] = field(default_factory=list)
    #: The operations whose backward pass turned finite gradients into others, in order, each with its layer.
    origins: list[tuple[str, str]] = field(default_factory=list)
    in_batch: frozenset[str] = frozenset()
    has_bad_loss: bool = False

    def joined(self, peer: "Trace") -> "Trace":
        """With that of a rank that computes other parts of the same layers."""
        calls = [
            Call(call.layer, call.inputs | other.inputs, call.outputs | other.outputs)
            for call, other in zip(self.calls, peer.calls, strict=False)
        ]
        return Trace(calls, self.origins + peer.origins, self.in_batch, self.has_bad_loss or peer.has_bad_loss)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with suppress(TypeError, ValueError):  # A container that cannot be rebuilt.
        map_batch(value, Tensor, note)
    return found


@torch.no_grad()
def nonfinite_kinds(value: Any) -> frozenset[str]:
    """Which of "NaN", "inf" and "-inf" the tensors in `value` hold."""
    kinds: set[str] = set()
    for tensor in tensors_in(value):
        if isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
            continue
        with suppress(RuntimeError):  # It has no plain values, as inside vmap.
            values = local_tensor(tensor.detach())
            if not values.isfinite().all():
                tests = {"NaN": values.isnan, "inf": values.isposinf, "-inf": values.isneginf}
                kinds.update(kind for kind, test in tests.items() if test().any())
    return frozenset(kinds)


class Tracer:
    """Looks at each layer's output, and at each operation of the backward pass."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._hooks = ExitStack()
        #: The layers that are running, innermost last, each with what was not finite in its input.
        self._running: list[tuple[str, frozenset[str]]] = [(_STEP, frozenset())]
        self._nodes: set[Any] = set()
        self._is_in_backward = False

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with self._hooks:
            for name, layer in module.named_modules():
                if isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                    continue
                label = f"{plain_name(name)!r} ({type(layer).__name__})" if name else f"{type(layer).__name__}.forward"
                self._hooks.enter_context(
                    layer.register_forward_pre_hook(partial(self._enter, label), with_kwargs=True)
                )
                self._hooks.enter_context(layer.register_forward_hook(self._leave))
            yield
        self._nodes.clear()

    @contextmanager
    def backward_of(self, loss: Tensor | None) -> Iterator[None]:
        """A layer that is recomputed in here is not listed again."""
        self._claim(loss)
        self.trace.has_bad_loss |= bool(nonfinite_kinds(loss))
        self._is_in_backward = True
        try:
            yield
        finally:
            self._is_in_backward = False

    def _enter(self, label: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._is_in_backward:
            self._claim((args, kwargs))
            self._running.append((label, nonfinite_kinds((args, kwargs))))

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not self._is_in_backward:
            self._claim(output)
            self.trace.calls.append(Call(*self._running.pop(), nonfinite_kinds(output)))

    def _claim(self, value: Any) -> None:
        """The operations that lead to `value`, and have no layer yet, belong to the one that is running."""
        waiting = [tensor.grad_fn for tensor in tensors_in(value)]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._nodes or not node.next_functions:
                continue
            self._nodes.add(node)
            hook = partial(self._after_node, self._running[-1][0], node.name())
            self._hooks.enter_context(node.register_hook(hook))
            waiting += [earlier for earlier, _ in node.next_functions]

    def _after_node(self, layer: str, operation: str, produced: Any, received: Any) -> None:
        if nonfinite_kinds(produced) and not nonfinite_kinds(received):
            self.trace.origins.append((layer, operation))


def describe(trace: Trace, healthy: Trace | None) -> list[str]:
    """What the `healthy` samples have too, such as a mask of -inf, is meant to be there."""
    lines = []
    if kinds := trace.in_batch - (_MASKED if healthy is None else healthy.in_batch):
        lines.append(f"The batch itself holds {_listed(kinds)}.")
    call = _first_bad_call(trace.calls, healthy)
    if call is not None:
        before = ", and its input is not finite either" if call.inputs - _MASKED else ""
        lines.append(f"The first layer whose output is not finite is {call.layer}: {_listed(call.outputs)}{before}.")
    elif trace.has_bad_loss:
        last = f", after {trace.calls[-1].layer}" if trace.calls else ""
        lines.append(f"No layer's output is at fault: the value arises in the code of {_STEP}{last}.")
    if not trace.has_bad_loss:
        origins = [origin for origin in trace.origins if healthy is None or origin not in healthy.origins]
        if origins := origins or trace.origins:
            layer, operation = origins[0]
            lines.append(f"The loss is finite. The first gradient that is not arises in {layer}, at {operation}.")
        else:
            lines.append("The loss and each operation's gradient are finite, but a sum of those gradients is not.")
    return lines


def _first_bad_call(calls: list[Call], healthy: Trace | None) -> Call | None:
    usual = {(call.layer, kind) for call in ([] if healthy is None else healthy.calls) for kind in call.outputs}
    unusual = [{kind for kind in call.outputs if (call.layer, kind) not in usual} for call in calls]
    first = next((position for position, kinds in enumerate(unusual) if kinds - _MASKED), len(calls))
    # An output with only -inf may be a mask. It counts if healthy samples lack it, and no finite output follows.
    while healthy is not None and first > 0 and unusual[first - 1]:
        first -= 1
    return calls[first] if first < len(calls) else None


def _listed(kinds: frozenset[str]) -> str:
    return " and ".join(sorted(kinds))
