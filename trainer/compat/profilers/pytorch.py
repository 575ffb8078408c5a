"""torch's profiler: a table of operators, and a trace of a few batches."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd.profiler_util import EventList
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerAction, ProfilerActivity, record_function

from fulmen.compat.profilers.simple import SimpleProfiler
from fulmen.loops.profiler import Profiler
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.members import Absent
from fulmen.utilities import rank_zero_info

#: A trace grows quickly, so it holds five batches. The slow first two are kept only if the run has no others.
_FIRST_BATCHES, _TRACED_BATCHES = 2, 5


class PyTorchProfiler(Profiler):
    """`profiler_kwargs` go to `torch.profiler.profile`. A `schedule` counts batches, and ends with its first trace."""

    STEP_FUNCTIONS = Absent("A schedule counts the batches of all loops. Use schedule=... to choose among them.")
    AVAILABLE_SORT_KEYS = {
        "count",
        *(
            key.format(device)
            for device in ("cpu", "cuda", "device")
            for key in ("{}_time", "{}_time_total", "self_{}_time_total", "{}_memory_usage", "self_{}_memory_usage")
        ),
    }

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        *,
        record_shapes: bool = False,
        with_stack: bool = False,
        export_to_flame_graph: bool = False,
        metric: str = "self_cpu_time_total",
        **profiler_kwargs: Any,
    ) -> None:
        super().__init__(dirpath, filename)
        # A copy, or jsonargparse would follow it and offer the arguments of both recorders.
        options = {**profiler_kwargs}
        if not options.pop("use_cuda", True):
            options.setdefault("activities", [ProfilerActivity.CPU])
        options |= {"record_shapes": True} if record_shapes or group_by_input_shapes else {}
        options |= {"with_stack": True} if with_stack or export_to_flame_graph else {}
        require_choice("metric", metric, ["self_cpu_time_total", "self_cuda_time_total"])
        recorder = torch.autograd.profiler.emit_nvtx if emit_nvtx else torch.profiler.profile
        for key in options:
            require_choice("argument", key, inspect.signature(recorder).parameters)
        for key in table_kwargs or {}:
            valid = inspect.signature(EventList.table).parameters.keys() - {"self", "sort_by", "row_limit"}
            require_choice("table_kwargs", key, valid)
        if sort_by_key is not None:
            require_choice("sort_by_key", sort_by_key, self.AVAILABLE_SORT_KEYS)
        if not callable(options.get("schedule") or _five_batches):
            raise ConfigurationError("schedule is not valid. Give what torch.profiler.schedule returns.")
        self._group_by_input_shapes = group_by_input_shapes
        self._emit_nvtx = emit_nvtx
        self._export_to_chrome = export_to_chrome
        self._table_options = {"row_limit": row_limit, **(table_kwargs or {})}
        self._sort_by_key = sort_by_key
        self._record_module_names = record_module_names
        self._profiler_kwargs = options
        self._flame_graph_metric = metric if export_to_flame_graph else None
        #: torch's profiler, while it runs.
        self.profiler: Any = None
        self.function_events: Any = None
        self._stop_recording: ExitStack | None = None
        self._ranges: dict[object, list[Any]] = {}
        #: The batch at which the newest trace ended.
        self._traced_at: int | None = None

    def start(self, action_name: str) -> None:
        if self._stop_recording is None:
            self._begin()
        self._open_range(action_name, action_name)

    def stop(self, action_name: str) -> None:
        self._close_range(action_name)

    def next_batch(self) -> None:
        if self.profiler is not None:
            self.profiler.step()

    def summary(self) -> str:
        recorded = self._end()
        if recorded is None or self._traced_at is None:
            return ""
        self.function_events = recorded.events()
        sort_by = self._sort_by_key or ("device_time_total" if torch.cuda.is_initialized() else "cpu_time_total")
        averages = recorded.key_averages(group_by_input_shape=self._group_by_input_shapes)
        return self._stats_to_str({"operators": averages.table(sort_by=sort_by, **self._table_options)})

    def teardown(self, stage: str | None) -> None:
        self._end()

    def _begin(self) -> None:
        stack = self._stop_recording = ExitStack()
        self._traced_at = None
        if self._emit_nvtx:
            stack.enter_context(torch.cuda.profiler.profile())
            stack.enter_context(torch.autograd.profiler.emit_nvtx(**self._profiler_kwargs))
        else:
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # The second recording replaces the first.
            options = {**self._profiler_kwargs, "schedule": self._schedule(), "on_trace_ready": self._on_trace_ready}
            self.profiler = stack.enter_context(torch.profiler.profile(**options))
        if self._record_module_names and self._lightning_module is not None:
            self._name_layers(self._lightning_module, stack)

    def _end(self) -> Any:
        """Returns torch's profiler, if it was running."""
        for key in list(self._ranges):
            while self._ranges[key]:
                self._close_range(key)
        recorded, stack = self.profiler, self._stop_recording
        self.profiler, self._stop_recording, self._ranges = None, None, {}
        if stack is not None:
            stack.close()
        return recorded

    def _schedule(self) -> Callable[[int], ProfilerAction] | None:
        given = self._profiler_kwargs.get("schedule", _five_batches)
        if given in (None, _five_batches):
            return given
        ends: list[int] = []

        def first_cycle(batch: int) -> ProfilerAction:
            action = ProfilerAction.NONE if ends and batch > ends[0] else given(batch)
            if action is ProfilerAction.RECORD_AND_SAVE:
                ends.append(batch)
            return action

        return first_cycle

    def _on_trace_ready(self, recorded: Any) -> None:
        if recorded.step_num == self._traced_at:  # The run has ended just as the second recording began.
            return
        self._traced_at = recorded.step_num
        if handler := self._profiler_kwargs.get("on_trace_ready"):
            handler(recorded)
            return
        if self._export_to_chrome:
            self._export(recorded.export_chrome_trace, self._trace_name())
        if self._flame_graph_metric:
            self._export(
                partial(recorded.export_stacks, metric=self._flame_graph_metric),
                self._prepare_filename(extension=".stack"),
            )

    def _export(self, export: Callable[[str], None], name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:  # torch writes only to this machine's disk.
            export(os.path.join(folder, name))
            self._write(name, Path(folder, name).read_bytes(), "wb")

    def _trace_name(self) -> str:
        return self._prepare_filename(extension=".pt.trace.json")

    def _name_layers(self, module: nn.Module, stack: ExitStack) -> None:
        """By hooks on all modules, since a hook on one would go into its copies."""
        names = {id(layer): f"{name} ({type(layer).__name__})" for name, layer in module.named_modules() if name}

        def enter(layer: nn.Module, *_: Any) -> None:
            if id(layer) in names:
                self._open_range(id(layer), names[id(layer)])

        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(
            register_module_forward_hook(lambda layer, *_: self._close_range(id(layer)), always_call=True)
        )

    def _open_range(self, key: object, label: str) -> None:
        self._ranges.setdefault(key, []).append(record_function(label).__enter__())

    def _close_range(self, key: object) -> None:
        if self._ranges.get(key):
            self._ranges[key].pop().__exit__(None, None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "profiler": None, "function_events": None, "_stop_recording": None, "_ranges": {}}


class TimesAndTrace(PyTorchProfiler):
    """What `profiler="pytorch"` means: the table of SimpleProfiler, and a trace."""

    def __init__(self) -> None:
        super().__init__(record_module_names=False)
        self._times = SimpleProfiler()

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self.dirpath = None
        super().setup(stage, local_rank, log_dir)
        self._times = SimpleProfiler()

    def start(self, action_name: str) -> None:
        super().start(action_name)
        self._times.start(action_name)

    def stop(self, action_name: str) -> None:
        self._times.stop(action_name)
        super().stop(action_name)

    def summary(self) -> str:
        self._end()
        if self._traced_at is not None:
            rank_zero_info(f"Trace written to {os.path.join(self.dirpath or '', self._trace_name())}")
        return self._times.summary()

    def _trace_name(self) -> str:
        return f"{self._stage}-rank{self.local_rank}.trace.json"


def _five_batches(batch: int) -> ProfilerAction:
    end = _FIRST_BATCHES + _TRACED_BATCHES
    if batch + 1 in (_FIRST_BATCHES, end):
        return ProfilerAction.RECORD_AND_SAVE
    return ProfilerAction.RECORD if batch < end else ProfilerAction.NONE
