"""Callbacks that store a whole data set's activations or logits on disk. `load_activations` reads them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from fulmen.callbacks.base import EndStep
from fulmen.callbacks.capture_base import EVALUATION, Capture, require
from fulmen.callbacks.rows.columns import fields_of, has_rows
from fulmen.callbacks.rows.writer import Batch
from fulmen.strategies.common.errors import ConfigurationError, require_int, suggest
from fulmen.strategies.common.names import plain_name

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class SaveActivations(Capture):
    """Stores the outputs, or the `inputs`, of the layers that have these names, globs or classes.

    With `stop_early`, a step ends as soon as each of them has been called.
    `options` are mask, labels, indices, fingerprint, resume, batch_dim, every_n_steps and chunk_bytes: see
    docs/capture.md.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        layers: str | type[nn.Module] | Sequence[str | type[nn.Module]],
        stages: str | Sequence[str] = EVALUATION,
        transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        inputs: bool = False,
        stop_early: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(dirpath, stages, transform, dtype, **options)
        self.layers: list[Any] = list(layers) if isinstance(layers, list | tuple | set) else [layers]
        is_valid = bool(self.layers) and all(isinstance(layer, str | type) for layer in self.layers)
        require("layers", layers, is_valid, "names such as 'encoder.2', globs such as 'blocks.*', or classes")
        require("inputs", inputs, isinstance(inputs, bool), "True or False")
        require("stop_early", stop_early, isinstance(stop_early, bool), "True or False")
        require("stop_early", stop_early, not stop_early or "train" not in self.stages, "it for evaluation stages only")
        self.inputs = inputs
        self.stop_early = stop_early
        #: The layers that the running step has yet to call, if it stops early.
        self._awaited: set[str] = set()
        #: Each layer's plain name, and its name in the model. The layers themselves would end up in a pickle.
        self._paths: dict[str, str] = {}

    def _prepare(self, pl_module: Module) -> None:
        self._paths = _find_layers(pl_module, self.layers)

    def _expected_names(self) -> list[str]:
        return list(self._paths)

    def _register_hooks(self, pl_module: Module, batch: Batch) -> None:
        for name, path in self._paths.items():
            layer = pl_module.get_submodule(path)
            if self.inputs:
                self._keep_hook(layer.register_forward_pre_hook(partial(self._on_inputs, name), with_kwargs=True))
            else:
                self._keep_hook(layer.register_forward_hook(partial(self._on_output, name)))

    def _watch_step(self, trainer: Trainer, pl_module: Module) -> None:
        """A filler stops at the same layer as the other ranks, so that all make the same exchanges."""
        if not self.stop_early:
            return
        captures = [c for c in trainer.callbacks if isinstance(c, Capture) and trainer.state.stage in c.stages]
        stopping = [capture for capture in captures if isinstance(capture, SaveActivations) and capture.stop_early]
        if len(stopping) < len(captures):
            raise ConfigurationError(
                "stop_early=True would end the step before another capture has its rows. Give it to each "
                "SaveActivations of this stage, and run SaveLogits in a pass of its own."
            )

        def reached(name: str, *_: Any) -> None:
            self._awaited.discard(name)
            if not any(capture._awaited for capture in stopping):
                raise EndStep

        self._awaited = set(self._paths)
        for name, path in self._paths.items():
            layer = pl_module.get_submodule(path)
            register = layer.register_forward_pre_hook if self.inputs else layer.register_forward_hook
            self._keep_hook(register(partial(reached, name)))

    def _on_inputs(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_repeat():
            return
        if len(args) == 1 and not kwargs:
            self._store(name, args[0])
        else:
            self._store(name, dict([*enumerate(args), *kwargs.items()]))

    def _on_output(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        if not self._is_repeat():
            self._store(name, output)


class SaveLogits(Capture):
    """Stores what the step returns, or its entry `key`. If it returns no more than a loss: the module's own output.

    With `top_k`, only the largest logits are stored, with their indices and the log-sum-exp of all.
    `options` are mask, labels, indices, fingerprint, resume, batch_dim, every_n_steps and chunk_bytes: see
    docs/capture.md.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        key: str = "logits",
        stages: str | Sequence[str] = EVALUATION,
        transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        top_k: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dirpath, stages, transform, dtype, **options)
        require("key", key, isinstance(key, str), "the name of an entry in what the step returns")
        if top_k is not None:
            require_int("top_k", top_k, 1)
        self.key = key
        self.top_k = top_k
        #: By (is training, loader), once there have been logits: whether they came from the step.
        self._step_gives: dict[tuple[bool, int], bool] = {}
        self._module_outputs: list[Any] = []

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._step_gives.clear()

    def _expected_names(self) -> list[str]:
        return [self.key]

    def _own_facts(self) -> dict[str, Any]:
        return {} if self.top_k is None else {"prefix": f"{self.key}/"}

    def _register_hooks(self, pl_module: Module, batch: Batch) -> None:
        if not self._step_gives.get((self._in_training, batch.loader)):
            self._keep_hook(pl_module.register_forward_hook(self._on_output))
            self._hooks.callback(self._module_outputs.clear)

    def _on_output(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_repeat():
            return
        fields = fields_of(output)
        if fields is not None:  # Without the key, the other fields are kept for the error's hint.
            output = {self.key: fields[self.key]} if self.key in fields else dict(fields)
        copy = apply_to_collection(output, Tensor, lambda tensor: tensor.detach().clone(), allow_frozen=True)
        self._module_outputs.append(copy)

    def _collect(self, outputs: Any, batch: Batch) -> None:
        source = (self._in_training, batch.loader)
        is_returned = self._has_logits(outputs)
        values = [outputs] if is_returned else self._module_outputs
        if values:
            self._step_gives[source] = is_returned
        elif self._in_training and not outputs:  # The step was skipped.
            return
        elif source not in self._step_gives:
            raise ConfigurationError(
                f"SaveLogits found nothing to save. Return the logits, or {{{self.key!r}: logits}}, from the step, or "
                "let the step call the module itself, as self(x)."
            )
        for value in values:
            fields = fields_of(value)
            if fields is not None and self.key not in fields:
                origin = "what the step returns" if is_returned else "the module's output"
                raise ConfigurationError(f"key={self.key!r} is not in {origin}. {suggest(self.key, map(str, fields))}")
            self._store(self.key, value if fields is None else fields[self.key])

    def _has_logits(self, outputs: Any) -> bool:
        """Whether a step's result has rows, apart from the labels, the indices and the mask."""
        fields = fields_of(outputs)
        if fields is None:
            return has_rows(outputs)
        parts = (self.labels, self.indices, self.mask)
        return has_rows([value for name, value in fields.items() if name not in parts])


def _find_layers(module: nn.Module, selectors: list[Any]) -> dict[str, str]:
    """The path in `module` of each layer that a name, a glob or a class selects, by its plain name."""
    paths: dict[str, str] = {}
    layers: dict[str, nn.Module] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        if path:  # A compiled wrapper comes before the layer that it holds, so the layer wins.
            paths[plain_name(path)] = path
            layers[plain_name(path)] = layer
    callable_layers = {name: layer for name, layer in layers.items() if type(layer).forward is not nn.Module.forward}
    chosen: dict[str, nn.Module] = {}
    for selector in selectors:
        if selector in callable_layers:
            chosen[selector] = callable_layers[selector]
            continue
        if selector in layers:
            raise ConfigurationError(
                f"The layer {selector!r} is never called. Name those inside it, as {selector + '.*'!r}."
            )
        matches = {name: layer for name, layer in callable_layers.items() if _is_match(selector, name, layer)}
        if not matches and isinstance(selector, type):
            hint = suggest(selector.__name__, {type(layer).__name__ for layer in layers.values()})
            raise ConfigurationError(f"The model has no layer of the class {selector.__name__}. {hint}")
        if not matches:
            raise ConfigurationError(f"The model has no layer {selector!r}. {suggest(selector, callable_layers)}")
        for name, layer in matches.items():
            if all(layer is not other for other in chosen.values()):  # A shared layer has several names.
                chosen[name] = layer
    return {name: paths[name] for name in chosen}


def _is_match(selector: str | type, name: str, layer: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(layer, selector)
    return fnmatchcase(name, selector) and ("**" in selector or name.count(".") == selector.count("."))
