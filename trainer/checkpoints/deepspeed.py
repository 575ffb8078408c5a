"""Reading a checkpoint folder that DeepSpeed wrote, at any stage, without DeepSpeed and without running its pickles.

The folder's `latest` names a sub-folder. There, `*_model_states.pt` has the module's state, the script's own entries
and the shapes. From stage 1 on, each rank's `*_optim_states.pt` has its part of the float32 weights and of the
optimizer's state, as flat tensors.
"""

import itertools
import math
import pickle
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fulmen.checkpoints.archive import Opened, open_archive, storage_address
from fulmen.checkpoints.checksums import Record, verify
from fulmen.checkpoints.errors import CheckpointError, DamagedCheckpointError
from fulmen.checkpoints.lazy import Region, StoredTensor
from fulmen.checkpoints.storage import StoragePath
from fulmen.strategies.common.names import has_torch_layout, parameter_keys, plain_name
from fulmen.strategies.common.tree import leaves
from fulmen.utilities import rank_zero_warn

_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
#: A file of a model that was split by tensors, by layers or by experts.
_MODEL_PARALLEL_FILE = re.compile(r"(.*mp_rank_(?!00)\d+|layer_\d+|expp_rank_\d+).*\.pt")
#: The entries of a model file that are DeepSpeed's own. The others are the script's.
_ENGINE_KEYS = re.compile(
    r"module|optimizer|lr_scheduler|buffer_names|\w*param_shapes|shared_params|frozen_param_fragments|data_sampler|"
    r"random_ltd|skipped_steps|global_steps|global_samples|[dm]p_world_size|ds_\w+|\w+_tensor_module_names|"
    r"universal_checkpoint_info|checkpoint_parallel_\w+"
)


class _Unloaded:
    """Takes the place of any class or function that a pickle names, so that nothing of it is imported or called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainDict:
    """The same for a subclass of dict, whose items are kept."""

    def __new__(cls, *arguments: Any) -> Any:
        return {}


class _WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Unloaded if module.partition(".")[0] == "deepspeed" else super().find_class(module, name)


def find_tag_folder(folder: StoragePath) -> StoragePath | None:
    """The folder with DeepSpeed's files, if there is one: `folder`, or the one that its `latest` names."""
    if (folder / "latest").exists() and not (folder / "latest").is_folder():
        with (folder / "latest").open("rb") as stream:
            folder = folder / stream.read().decode(errors="replace").strip()
    return folder if any(child.name.endswith("_model_states.pt") for child in folder.children()) else None


def open_tag_folder(folder: StoragePath, weights_only: bool | None) -> Opened:
    """The content under Lightning's keys. Weights are float32, and stay on disk until they are used."""
    for child in folder.children():
        if _MODEL_PARALLEL_FILE.fullmatch(child.name):
            raise CheckpointError(
                f"{folder} holds a model that was split by tensors, layers or experts ({child.name}). Merge it with "
                "DeepSpeed's ds_to_universal.py or with the library that split it."
            )
    model_files = _by_rank(folder, _MODEL_FILE)
    models = [_read_model_file(file, weights_only is False and file is model_files[0]) for file in model_files]
    model = models[0]
    weights = {name: _in_float32(value) for name, value in model["module"].items()}
    optimizer = model.get("optimizer")
    if model.get("param_shapes"):
        ranks = _Partitions(folder, model)
        if ranks.splits_each_weight:
            weights = _without_placeholders(weights, model) | _frozen_weights(folder, models, ranks.count)
        weights |= ranks.weights()
        optimizer = ranks.optimizer_state()
    for alias, name in (model.get("shared_params") or {}).items():
        if name in weights:
            weights[alias] = weights[name]

    content = {"epoch": 0, "global_step": model.get("global_steps", 0)}
    if model.get("lr_scheduler"):
        content["lr_schedulers"] = [model["lr_scheduler"]]
    if has_torch_layout(optimizer):
        content["optimizer_states"] = [optimizer]
    content |= {key: value for key, value in model.items() if not _ENGINE_KEYS.fullmatch(key)}
    content["state_dict"] = {_own_name(name): value for name, value in weights.items()}
    for where in list(_drop_unloaded(content, "checkpoint")):
        rank_zero_warn(f"{where} of {folder} is a Python object, and is left out. weights_only=False would load it.")
    records = {record: None for tensor in leaves(content, StoredTensor) for record in tensor.records}
    return Opened(content, list(records), {})


class _Partitions:
    """The ranks' flat tensors.

    Stages 1 and 2 lay a parameter group's weights end to end, and cut that into one part a rank. Stage 3 cuts each
    weight into equal parts, and a rank lays its parts of all groups end to end, over any number of tensors.
    """

    def __init__(self, folder: StoragePath, model: dict[str, Any]) -> None:
        files = [_open(file) for file in _by_rank(folder, _OPTIMIZER_FILE)]
        self._states = [file.content["optimizer_state_dict"] for file in files]
        self._records = {
            address: [file.by_address[address]] if address in file.by_address else file.records
            for file in files
            for address in map(storage_address, leaves(file.content, Tensor))
        }
        #: For each flat tensor, the shapes of the weights in it.
        self._groups = model["param_shapes"]
        counts: Any = self._states[0]["partition_count"] if files else model.get("dp_world_size")
        self.count: int = max(counts) if isinstance(counts, list) else counts
        _require_files(folder, "optim_states", len(files), self.count)
        self.splits_each_weight = "fp32_flat_groups" in self._states[0]

    def weights(self) -> dict[str, Tensor]:
        key = "fp32_flat_groups" if self.splits_each_weight else "single_partition_of_fp32_groups"
        return self._unflatten([state[key] for state in self._states])

    def optimizer_state(self) -> dict[str, Any] | None:
        """In torch's layout, by name. None unless each entry is a number, or has a value for each weight's element."""
        key = "optimizer_state_dict" if self.splits_each_weight else "base_optimizer_state"
        optimizers = [state.get(key) for state in self._states]
        if not all(map(has_torch_layout, optimizers)) or len(parameter_keys(optimizers[0])) != len(self._groups):
            return None
        by_rank = [[saved["state"][index] for index in sorted(saved["state"])] for saved in optimizers]
        state: dict[str, dict[str, Any]] = {}
        for entry, value in (by_rank[0][0] if by_rank[0] else {}).items():
            if isinstance(value, Tensor) and value.dim():
                if not all(isinstance(flat.get(entry), Tensor) for flats in by_rank for flat in flats):
                    return None
                values = self._unflatten([[flat[entry] for flat in flats] for flats in by_rank])
            else:
                if isinstance(value, Tensor):
                    verify(self._records[storage_address(value)])
                values = {name: _copied(value) for group in self._groups for name in group}
            for name, item in values.items():
                state.setdefault(_own_name(name), {})[entry] = item
        groups, shapes = [], iter(self._groups)
        for settings in optimizers[0]["param_groups"]:  # Each of its "params" is a flat tensor.
            names = [_own_name(name) for _ in settings["params"] for name in next(shapes)]
            groups.append({key: _copied(value) for key, value in settings.items() if key != "step"} | {"params": names})
            for name in state.keys() & names if "step" in settings else ():  # DeepSpeed's Adam may count by group.
                state[name].setdefault("step", settings["step"])
        return {"state": state, "param_groups": groups}

    def _unflatten(self, by_rank: list[list[Tensor]]) -> dict[str, Tensor]:
        found, offset = {}, 0
        paddings = self._states[0].get("param_alignment_paddings")
        for index, shapes in enumerate(self._groups):
            offset = offset if self.splits_each_weight else 0
            for position, (name, shape) in enumerate(shapes.items()):
                length = math.prod(shape)
                if self.splits_each_weight:
                    length = math.ceil(length / self.count)
                    pieces = [piece for flats in by_rank for piece in _slices(flats, offset, length)]
                else:
                    pieces = _slices([flats[index] for flats in by_rank], offset, length)
                    length += paddings[index][position] if paddings else 0
                found[name] = self._stored(pieces, torch.Size(shape))
                offset += length
        return found

    def _stored(self, pieces: list[Tensor], shape: torch.Size) -> Tensor:
        records: list[Record] = [record for piece in pieces for record in self._records[storage_address(piece)]]

        def read(region: Region) -> Tensor:
            verify(records)
            return _joined(pieces, shape)[region]

        return StoredTensor.of(shape, torch.float32, read, records) if shape and pieces else read(())


def _slices(flats: list[Tensor], start: int, length: int) -> list[Tensor]:
    """Views of that range of the tensors, as if they were one."""
    ends = itertools.accumulate(map(len, flats))
    views = [
        flat.detach()[max(0, start - end + len(flat)) : max(0, start + length - end + len(flat))]
        for flat, end in zip(flats, ends, strict=True)
    ]
    if sum(map(len, views)) != length:
        raise ValueError("its flat tensors are shorter than its weights")
    return [view for view in views if len(view)]


def _joined(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat([torch.empty(0), *pieces])[: shape.numel()].view(shape).float()


def _without_placeholders(weights: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """At stage 3, the module's state has a tensor of at most one element in the place of each parameter."""
    return {
        name: value
        for name, value in weights.items()
        if name in model["buffer_names"] or name.endswith("_extra_state") or value.numel() > 1
    }


def _frozen_weights(folder: StoragePath, models: list[dict[str, Any]], ranks: int) -> dict[str, Tensor]:
    shapes = models[0].get("frozen_param_shapes") or {}
    if shapes:
        _require_files(folder, "model_states", len(models), ranks)
    return {
        name: _joined([model["frozen_param_fragments"][name].flatten() for model in models], torch.Size(shape))
        for name, shape in shapes.items()
    }


def _by_rank(folder: StoragePath, pattern: re.Pattern[str]) -> list[StoragePath]:
    matches = [match for child in folder.children() if (match := pattern.fullmatch(child.name))]
    return [folder / match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]


def _require_files(folder: StoragePath, kind: str, found: int, ranks: int) -> None:
    if found != ranks:
        raise DamagedCheckpointError(
            f"{folder} was written by {ranks} rank(s), but has {found} *_{kind}.pt file(s). If each node wrote to a "
            "disk of its own, copy their files into one folder."
        )


def _open(file: StoragePath) -> Opened:
    with file.open("rb") as stream:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return open_archive(file, True, "mapped")


def _stand_in(name: str) -> Any:
    if name == "builtins.getattr":  # A pickle reaches a method or an inner class with it, and calls that.
        return lambda *_: _Unloaded
    return _PlainDict if name.lower().endswith("dict") else _Unloaded


def _read_model_file(file: StoragePath, is_trusted: bool) -> dict[str, Any]:
    if is_trusted:
        unpickling = SimpleNamespace(__name__="pickle", Unpickler=_WithoutDeepSpeed)
        with file.open("rb") as stream:
            return torch.load(stream, "cpu", unpickling, weights_only=False)
    opened = _open(file)
    verify(opened.records)
    return opened.content


def _drop_unloaded(entries: dict[Any, Any], where: str) -> Iterator[str]:
    """Delete the entries that hold a stand-in, and name them."""
    for key, value in list(entries.items()):
        if isinstance(value, dict):
            yield from _drop_unloaded(value, f"{where}[{key!r}]")
        elif leaves(value, _Unloaded) or {_Unloaded, _PlainDict} & set(leaves(value, type)):
            del entries[key]
            yield f"{where}[{key!r}]"


def _own_name(name: str) -> str:
    """Lightning before 2.1 wrapped the module."""
    return plain_name(name.removeprefix("_forward_module."))


def _in_float32(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype not in (torch.float16, torch.bfloat16):
        return value
    if not value.dim():
        return value.float()
    return StoredTensor.of(value.shape, torch.float32, lambda region: value[region].float(), [])


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
