"""Which parameters a trial has trained, and why the others were not."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from fulmen.callbacks.optional import masks
from fulmen.checks.findings import Finding
from fulmen.checks.trials.report import listed
from fulmen.checks.trials.trial import CannotCheck
from fulmen.checks.trials.values import sample_of
from fulmen.hooks import ModuleHooks
from fulmen.loops.parts import Session
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.common.user_code import names_in, overrides, user_methods
from fulmen.strategies.engine.shards import Shard

_FROM_THE_MODULE = "Build it from self.parameters() in configure_optimizers, and replace no layer afterwards."
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


class ParameterUse:
    """Parameters go by their names. `finish` sets `findings`, from what all ranks have seen."""

    def __init__(self, originals: set[Tensor]) -> None:
        self._originals = originals
        self._untouched = [parameter for parameter in originals if parameter.grad is None]
        self._first_weights: dict[str, Tensor] = {}
        self._with_gradient: set[str] = set()
        self._active_optimizers: set[int] = set()
        #: Tensors that have had a gradient and are no parameters of the module, by the attribute that holds them.
        self._unregistered: dict[str, Tensor] = {}
        #: The parameters that the newest step has created, and the names of such ones that have had a gradient.
        self._created: list[tuple[str, Tensor]] = []
        self._short_lived: set[str] = set()
        #: What the steps have returned: "none", "constant" for a loss without a graph, or "loss".
        self._returned: set[str] = set()
        self.batches = 0
        self.findings: list[Finding] = []
        self.trains = False
        self.first_trained = "the first parameter"

    def begin(self, session: Session) -> None:
        if not self._originals.isdisjoint(_optimized(session)):
            raise CannotCheck(
                "the optimizer gets the module's parameters from a variable outside it, so a trial would change them. "
                "Build it in configure_optimizers, from self.parameters()."
            )
        self._first_weights = weight_samples(session)

    def noting_new_layers(self) -> RemovableHandle:
        """A context for a step."""
        self._created = []
        return register_module_parameter_registration_hook(
            lambda layer, name, parameter: self._created.append((f"{type(layer).__name__}.{name}", parameter))
        )

    def note_outputs(self, session: Session, outputs: Any) -> Any:
        """Returns what the loop is to get. A loss without a graph would end the trial."""
        loss = loss_in(outputs)
        module = session.module
        is_constant = loss is not None and not loss.requires_grad and not overrides(module, "backward", ModuleHooks)
        self._returned.add("none" if outputs is None else "constant" if is_constant else "loss")
        return None if is_constant and module.automatic_optimization else outputs

    def note_gradients(self, session: Session) -> None:
        if any(parameter.grad is not None for parameter in self._untouched):
            for parameter in self._untouched:
                parameter.grad = None
            raise CannotCheck("the step reaches the module's layers through a variable outside it. Use self.")
        named = session.module.named_parameters()
        self._with_gradient |= {name for name, parameter in named if parameter.grad is not None}
        for number, optimizer in enumerate(session.trainer.optimizers):
            if any(parameter.grad is not None for parameter in parameters_of(optimizer)):
                self._active_optimizers.add(number)
        for name, tensor in _unregistered(session.module):
            if tensor.is_leaf and tensor.grad is not None:
                self._unregistered.setdefault(name, tensor)
        registered = set(session.module.parameters())
        self._short_lived |= {name for name, new in self._created if new not in registered and new.grad is not None}

    def all_train(self, session: Session) -> bool:
        self._with_gradient = _union(session, self._with_gradient)
        optimized = set(_optimized(session))
        return all(name in self._with_gradient for name, weight in _trainable(session).items() if weight in optimized)

    def finish(self, session: Session) -> None:
        last, first = weight_samples(session), self._first_weights
        changed = {name for name in last.keys() & first.keys() if not torch.equal(last[name], first[name])}
        changed |= (last.keys() - first.keys()) & self._with_gradient  # They were lazy, or had another name.
        self._with_gradient = _union(session, self._with_gradient)
        self._returned = _union(session, self._returned)
        self._active_optimizers = _union(session, self._active_optimizers)
        self.findings = list(self._judge(session, _union(session, changed)))

    def _judge(self, session: Session, changed: set[str]) -> Iterator[Finding]:
        module, trainable, optimized = session.module, _trainable(session), set(_optimized(session))
        if not optimized:  # `configure_optimizers` has returned None, of which `fit` warns.
            return
        held = [name for name, parameter in module.named_parameters() if parameter in optimized]
        batches = "the first batch" if self.batches == 1 else f"the first {self.batches} batches"
        # An input that requires a gradient may be kept in an attribute too, but only until the next batch.
        kept = {tensor for _, tensor in _unregistered(module)}
        unregistered = {name: tensor for name, tensor in self._unregistered.items() if tensor in kept}
        trained = [name for name in held if name in self._with_gradient or name in changed]
        self.trains = bool(trained or self._active_optimizers)
        self.first_trained = next(iter(trained), self.first_trained)
        if not self.trains:
            yield from self._explain_no_training(session, bool(held), batches)
            return
        for number, optimizer in enumerate(session.trainer.optimizers):
            weights = set(parameters_of(optimizer))
            if weights and number not in self._active_optimizers and weights.isdisjoint(module.parameters()):
                message = f"Optimizer {number} ({type(optimizer).__name__}) trains nothing: it holds other parameters"
                yield Finding("error", f"{message} than the module's.", _FROM_THE_MODULE)
        if module.automatic_optimization and "constant" in self._returned:
            message = "In some steps the loss depends on no trainable parameter, so the backward pass would raise."
            yield Finding("error", message, "Return None to skip such a batch.")
        if unregistered:
            yield Finding(
                "error" if not optimized.issuperset(unregistered.values()) else "warning",
                "These get a gradient, but are not registered in the module, so self.parameters(), checkpoints and the "
                f"move to the device leave them out: {listed(unregistered)}.",
                "Use nn.ModuleList, nn.ModuleDict or nn.Parameter.",
            )
        if self._short_lived:
            message = f"The step creates layers that are in no optimizer: {listed(sorted(self._short_lived))}."
            yield Finding("warning", message, "Unless they are meant to start anew each time, create them in __init__.")
        outside = [name for name, weight in trainable.items() if weight not in optimized and name not in changed]
        if forgotten := [name for name in outside if name in self._with_gradient]:
            yield Finding(
                "error",
                f"These get a gradient, but are in no optimizer, so they never change: {listed(forgotten)}.",
                "Add them in configure_optimizers, or freeze them with requires_grad_(False).",
            )
        if idle := [name for name in outside if name not in self._with_gradient]:
            yield Finding(
                "warning",
                f"These are in no optimizer, and got no gradient in {batches}: {listed(idle)}.",
                "If they are meant to stay as they are, freeze them with requires_grad_(False).",
            )
        if unused := [name for name in held if name in trainable and name not in trained]:
            yield Finding(
                "warning",
                f"{listed(unused)} got no gradient in {batches}.",
                "Unless they are trained later, look for a layer that is never called, an output that is not used, "
                "detach() and torch.no_grad().",
            )
        if not changed and trained and session.strategy.scaler is None:  # Loss scaling skips the first updates.
            message = f"There are gradients, but no weight changed in {batches}."
            if module.automatic_optimization or _mentions_step(module):
                yield Finding("warning", message, "Look for a rate of 0, or for a gradient of 0, as after round().")
            else:
                message = f"{message} Under manual optimization nothing steps the optimizer."
                yield Finding("error", message, "Call self.optimizers().step().")

    def _explain_no_training(self, session: Session, holds_any: bool, batches: str) -> Iterator[Finding]:
        is_automatic = session.module.automatic_optimization
        has_no_loss = is_automatic and self._returned == {"none"}
        holds_others = not holds_any or bool(self._with_gradient)
        if has_no_loss:
            message = f"Nothing is trained: training_step returned no loss in {batches}."
            yield Finding("error", message, "End it with `return loss`.")
        if holds_others:
            yield Finding(
                "error",
                "Nothing is trained: the optimizer holds other parameters than those of the module that get a "
                f"gradient{f', which are {listed(sorted(self._with_gradient))}' if self._with_gradient else ''}.",
                _FROM_THE_MODULE,
            )
        if has_no_loss or holds_others:
            return
        if not _trainable(session):
            remedy = "All of them are frozen. Call requires_grad_(True) on those that are to be trained."
        elif is_automatic:
            remedy = "Between the parameters and the loss, look for detach(), item(), argmax() and torch.no_grad()."
        else:
            remedy = "Under manual optimization, call self.manual_backward(loss) and then step the optimizer."
        yield Finding("error", f"Nothing is trained: no parameter gets a gradient in {batches}.", remedy)


def loss_in(outputs: Any) -> Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss if isinstance(loss, Tensor) else None


def weight_samples(session: Session) -> dict[str, Tensor]:
    """Of this rank's part of each parameter. Every rank must call this."""
    state = session.strategy.module_state()
    for name in masks.masked_places(session.module):  # A checkpoint need not keep the values under a mask.
        if f"{name}_orig" in state and f"{name}_mask" in state:
            masks.apply_mask(state, name)
            state[f"{name}_orig"] = state[name]
    parts = {name: state.get(name) for name, _ in session.module.named_parameters()}
    parts = {name: part.rows if isinstance(part, Shard) else part for name, part in parts.items()}
    return {
        name: sample_of(part) for name, part in parts.items() if part is not None and not nn.parameter.is_lazy(part)
    }


def _mentions_step(module: nn.Module) -> bool:
    """A module may step only after more batches than a trial has."""
    methods = (function for _, name, function in user_methods(type(module)) if getattr(type(module), name) is function)
    return any("step" in names_in(inspect.unwrap(function).__code__.co_names) for function in methods)


def _optimized(session: Session) -> list[Tensor]:
    return [parameter for optimizer in session.trainer.optimizers for parameter in parameters_of(optimizer)]


def _trainable(session: Session) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in session.module.named_parameters() if parameter.requires_grad}


def _union(session: Session, names: set[Any]) -> set[Any]:
    return set().union(*session.strategy.mesh.world.gather(names, "a trial's parameters"))


def _unregistered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Layers in a plain list or dict, and tensors that require gradients without being parameters."""
    registered = set(module.parameters())
    for path, layer in module.named_modules():
        for attribute in sorted(vars(layer).keys() - TORCH_ATTRIBUTES):
            value, name = vars(layer)[attribute], f"{path}.{attribute}".lstrip(".")
            hidden = [weight for inner in leaves(value, nn.Module) for weight in inner.parameters()]
            yield from ((name, tensor) for tensor in (*hidden, *leaves(value, Tensor)) if tensor not in registered)


def find_converted_parameters(module: nn.Module) -> Iterator[Finding]:
    """As `nn.Parameter(...).to(device)` is. Only the user's own module shows that, since a copy has no graph."""
    registered, names = set(module.parameters()), []
    for name, tensor in _unregistered(module):
        node: Any = tensor.grad_fn
        while node is not None and len(inputs := [inner for inner, _ in node.next_functions if inner]) == 1:
            node = inputs[0]
        if isinstance(source := getattr(node, "variable", None), nn.Parameter) and source not in registered:
            names.append(name)
    if names:
        yield Finding(
            "error",
            f"These are computed from a parameter that is not registered, so they never change: {listed(names)}.",
            "Make nn.Parameter the last call, as in nn.Parameter(values.to(device) * 0.02).",
        )
