"""torchmetrics objects, known by their methods so that torchmetrics need not be installed."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.tree import move_to_device
from fulmen.utilities import rank_zero_warn


def is_metric(value: Any) -> bool:
    return isinstance(value, nn.Module) and all(hasattr(value, name) for name in ("update", "compute", "reset"))


def items(dictionary: Any) -> Iterable[tuple[str, Any]]:
    """The items of a dict, or the live members of a MetricCollection, which by default gives copies."""
    if isinstance(dictionary, nn.Module) and "copy_state" in inspect.signature(dictionary.items).parameters:  # type: ignore[arg-type]
        return dictionary.items(copy_state=False)  # type: ignore[operator]
    return dictionary.items()


def last_batch_value(metric: Any) -> Tensor | None:
    """What the metric's last call returned."""
    return getattr(metric, "_forward_cache", None)


def states(module: nn.Module) -> dict[tuple[str, str], Any]:
    """The state of every metric in `module`, by the metric's path and the state's name."""
    return {
        (path, name): value
        for path, metric in module.named_modules()
        if is_metric(metric) and not isinstance(metric, nn.ModuleDict)
        for name, value in getattr(metric, "metric_state", {}).items()
    }


def copy_states(module: nn.Module) -> dict[tuple[str, str], Any]:
    return {key: value.clone() if isinstance(value, Tensor) else list(value) for key, value in states(module).items()}


def state_dict(module: nn.Module, left_out: Collection[str]) -> dict[str, dict[str, Any]]:
    """This rank's updates so far, by the metric's path. A module's own state_dict leaves them out."""
    saved: dict[str, dict[str, Any]] = {}
    for (path, name), value in copy_states(module).items():
        if path not in left_out and getattr(module.get_submodule(path), "update_called", True):
            saved.setdefault(path, {})[name] = value
    return saved


def load_state_dicts(module: nn.Module, rank_states: list[dict[str, dict[str, Any]]], device: torch.device) -> None:
    """Take over the updates of one rank, or of several if there are fewer ranks now."""
    metrics: dict[str, Any] = {path: module.get_submodule(path) for path, _ in states(module)}
    for path, metric in metrics.items():
        parts = [move_to_device(saved[path], device) for saved in rank_states if path in saved]
        if not parts:
            continue
        for name, value in parts[0].items():
            setattr(metric, name, value)
        metric._update_count = 1  # Otherwise it warns that it has had no update.
        try:
            for other in parts[1:]:
                metric.merge_state(other)
        except (AttributeError, RuntimeError):
            rank_zero_warn(
                f"{path} cannot merge the states of several ranks, so this epoch's value misses some batches."
            )


def remember(module: nn.Module) -> Callable[[], None]:
    """A function that undoes all updates that the module's metrics get until it is called."""
    live_states = states(module)
    copies = copy_states(module)

    @torch.no_grad()
    def undo() -> None:
        # The old object is changed in place and put back, because the members of a MetricCollection share it.
        for (path, name), value in live_states.items():
            if isinstance(value, list):
                value[:] = copies[path, name]
            else:
                value[...] = copies[path, name]
            setattr(module.get_submodule(path), name, value)

    return undo


def leave_inference_mode(module: nn.Module) -> None:
    """A metric that was reset in inference mode holds tensors that a later fit could not update in place."""
    # The members of a MetricCollection share their state, and must go on doing so.
    copies: dict[Tensor, Tensor] = {}
    for (path, name), value in states(module).items():
        if isinstance(value, Tensor) and value.is_inference():
            setattr(module.get_submodule(path), name, copies.setdefault(value, value.clone()))


def align_list_states(module: nn.Module, group: Group, device: torch.device) -> None:
    """Pad list states with empty tensors. torchmetrics gathers them entry by entry, and hangs on unequal lists."""
    if group.size == 1:
        return
    lists = {key: value for key, value in states(module).items() if isinstance(value, list)}
    layouts = {
        key: (len(value), tuple(value[0].shape[1:]), value[0].dtype)
        for key, value in lists.items()
        if value and isinstance(value[0], Tensor)
    }
    for rank_layouts in group.gather(layouts, "the end of an epoch"):
        for key, (length, width, dtype) in rank_layouts.items():
            lists[key] += [torch.empty(0, *width, dtype=dtype, device=device)] * (length - len(lists[key]))
