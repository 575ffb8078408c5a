"""What an optimizer holds, whatever its class: in its own attributes, and in those of the optimizers that it wraps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import leaves, map_leaves, tree_map
from fulmen.strategies.common.user_code import is_user_code

#: The attribute names, keys and indices that lead from an optimizer to a value.
Path = tuple[Any, ...]
#: An optimizer may refer to anything, such as a logger, so the search ends at this depth.
_MAX_DEPTH = 8


class OptimizerContents:
    """The contents at one moment. A *table* is a dict whose keys are parameters or their ids, such as `state`."""

    def __init__(self, optimizer: Optimizer, parameters: Iterable[Tensor] | None = None) -> None:
        known = parameters_of(optimizer) if parameters is None else parameters
        self._parameters = {id(parameter): parameter for parameter in known}
        #: Every dict, because a table that is empty looks like any other.
        self.dicts: dict[Path, dict[Any, Any]] = {}
        self.tables: dict[Path, dict[Any, Any]] = {}
        #: The "params" of the groups.
        self.parameter_lists: list[list[Tensor]] = []
        #: The optimizer, and the objects that were searched.
        self.objects: list[Any] = []
        #: All other values, each as its container and its key there. A tuple counts as one value.
        self.others: dict[Path, tuple[Any, Any]] = {}
        self._entries: dict[int, dict[Path, Any]] = {}
        self._sets: list[set[Any]] = []
        self._seen: set[int] = set()
        self._search(optimizer, ())

    def parameter_for(self, key: Any) -> Tensor | None:
        """The parameter that `key` is, or is the id of."""
        return self._parameters.get(key if type(key) is int else id(key))

    def entries(self, parameter: Tensor) -> dict[Path, Any]:
        """The tables that have an entry for `parameter`, each with the key that it uses."""
        return self._entries.get(id(parameter), {})

    def state_of(self, parameter: Tensor) -> dict[Path, Any]:
        """What each table has for `parameter`."""
        return {path: self.tables[path][key] for path, key in self.entries(parameter).items()}

    def drop_state(self, parameter: Tensor) -> None:
        """An entry without tensors, such as a name, stays in a table other than `state`."""
        for path, key in list(self.entries(parameter).items()):
            if path[-1] == "state" or leaves(self.tables[path][key], Tensor):
                del self.tables[path][key], self._entries[id(parameter)][path]

    def other_values(self) -> dict[Path, Any]:
        return {path: container[key] for path, (container, key) in self.others.items()}

    def loose_paths(self) -> list[Path]:
        """Where there are parameters, or tensors of several values, outside the groups and the tables."""

        def is_loose(value: Any) -> bool:
            if isinstance(value, tuple):
                return any(map(is_loose, value))
            return self.parameter_for(value) is not None or (isinstance(value, Tensor) and value.numel() > 1)

        return [path for path, value in self.other_values().items() if is_loose(value)]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        """Replace every tensor but the parameters."""

        def changed(value: Any) -> Any:
            return change(value) if self.parameter_for(value) is None else value

        entries = [(table, key) for table in self.tables.values() for key in table]
        for container, key in (*entries, *self.others.values()):
            if isinstance(value := container[key], dict):
                value.update(map_leaves(value, Tensor, changed))
            elif isinstance(value, Tensor | list | tuple):
                container[key] = map_leaves(value, Tensor, changed)

    def rebind(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Outside the groups, put other tensors and their ids in place of these parameters and theirs."""
        new_by_id = {id(old): new for old, new in replacements.items()}

        def rebound(value: Any) -> Any:
            if type(value) is int:
                return id(new_by_id[value]) if value in new_by_id else value
            return new_by_id.get(id(value), value)

        for table in self.tables.values():
            items = [(rebound(key), value) for key, value in table.items()]
            table.clear()
            table.update(items)
        for members in self._sets:
            changed = set(map(rebound, members))
            members.clear()
            members.update(changed)
        for container, key in self.others.values():
            if isinstance(container[key], Tensor | int | tuple):
                container[key] = tree_map(lambda value: type(value) is not tuple, rebound, container[key])

    def _search(self, value: Any, path: Path) -> bool:
        """Returns whether `value` is a container."""
        is_object = _is_searched_object(value)
        if not (is_object or isinstance(value, dict | list | deque | set)) or len(path) > _MAX_DEPTH:
            return False
        if id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if isinstance(value, set):
            self._sets.append(value)
        elif isinstance(value, dict):
            self._search_dict(value, path)
        elif is_object:
            self.objects.append(value)
            self._search_dict(vars(value), path)
        elif path[-1] == "params" and "param_groups" in path and isinstance(value, list):
            self.parameter_lists.append(value)
        else:
            self._search_items(value, range(len(value)), path)
        return True

    def _search_dict(self, values: dict[Any, Any], path: Path) -> None:
        self.dicts[path] = values
        other_keys = []
        for key in values:
            if (parameter := self.parameter_for(key)) is None:
                other_keys.append(key)
            else:
                self.tables[path] = values
                self._entries.setdefault(id(parameter), {})[path] = key
        # The groups come first, so that a second name for one of their lists is not taken for another list.
        self._search_items(values, sorted(other_keys, key=lambda key: not _is_groups(key)), path)

    def _search_items(self, container: Any, keys: Iterable[Any], path: Path) -> None:
        for key in keys:
            if not self._search(container[key], (*path, key)):
                self.others[(*path, key)] = container, key


def _is_groups(key: Any) -> bool:
    return isinstance(key, str) and key == "param_groups"


def _is_searched_object(value: Any) -> bool:
    if isinstance(value, nn.Module) or type(value).__new__ is not object.__new__ or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, Optimizer) or is_user_code(type(value))


@contextmanager
def swapped_everywhere(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """As `swapped_parameters`, for an optimizer that may also keep its parameters elsewhere than torch's do."""
    contents, parameters = OptimizerContents(optimizer), parameters_of(optimizer)
    lists = {id(tensors): tensors for tensors in contents.parameter_lists}
    lists |= {id(group["params"]): group["params"] for group in optimizer.param_groups}
    originals = [(tensors, list(tensors)) for tensors in lists.values()]
    moved = {old: new for old, new in replacements.items() if new is not None and new is not old}
    if moved:
        contents.rebind(moved)
    for tensors, original in originals:
        swapped = (replacements.get(parameter, parameter) for parameter in original)
        tensors[:] = [tensor for tensor in swapped if tensor is not None]
    try:
        yield
    finally:
        for tensors, original in originals:
            tensors[:] = original
        if moved:  # a new search, because loading a state replaces the tables
            now = OptimizerContents(optimizer, [*parameters, *moved.values()])
            now.rebind({new: old for old, new in moved.items()})


def describe(path: Path) -> str:
    """The attribute at which `path` begins, and the names that follow: "inner.slow"."""
    return ".".join(key for key in path if isinstance(key, str))
