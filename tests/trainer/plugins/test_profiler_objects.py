"""Profiler objects. What the names "simple" and "pytorch" give is tested with the loops."""

import json
import pickle
import pstats
from collections import Counter
from pathlib import Path

import pytest
import torch

from fulmen.profilers import AdvancedProfiler, PassThroughProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from support.matrix import DISTRIBUTED, Setup
from support.sharding import Net, loader

ONE = Setup("auto", 1)


class Marking(Net):
    def training_step(self, batch, batch_idx):
        with self.trainer.profiler.profile("mine/loss"):
            return self.loss(batch)


def fit(profiler, batches=3, setup=ONE):
    trainer = setup.trainer(profiler=profiler)
    trainer.fit(Marking(), loader(setup, batches))
    return trainer


def events_in(path):
    return Counter(event.get("name") for event in json.loads(Path(path).read_text())["traceEvents"])


def test_without_one_profile_still_works():
    assert type(fit(None).profiler) is PassThroughProfiler


def test_a_subclass_sees_nested_actions_and_each_run():
    class Listing(Profiler):
        events = []

        def start(self, action_name):
            self.events.append(f"<{action_name}")

        def stop(self, action_name):
            self.events.append(f"{action_name}>")

        def summary(self):
            return "100% listed"

        def teardown(self, stage):
            self.events.append(stage)

    fit(Listing("reports", "list"), 1)
    assert "<training_step <mine/loss mine/loss> training_step> <backward" in " ".join(Listing.events)
    assert Listing.events[-1] == "fit"
    assert Path("reports/fit-list.txt").read_text() == "100% listed\n"


def test_simple_keeps_each_call_and_reports_the_newest_run():
    profiler = SimpleProfiler(filename="times")
    fit(profiler, 3)
    fit(profiler, 2)
    assert len(profiler.recorded_durations["mine/loss"]) == 5
    rows = [line.split() for line in Path("fit-times.txt").read_text().splitlines()]
    assert [row[1] for row in rows if row[0] == "mine/loss"] == ["3", "2"]


def test_an_action_may_have_the_name_of_a_built_in_one():
    class Namesake(Net):
        def training_step(self, batch, batch_idx):
            with self.trainer.profiler.profile("training_step"):
                return self.loss(batch)

    profiler = SimpleProfiler()
    ONE.trainer(profiler=profiler).fit(Namesake(), loader(ONE, 2))
    assert [len(profiler.recorded_durations[name]) for name in ("training_step", "training_step (inner)")] == [2, 2]


def test_advanced_counts_the_calls_inside_an_action():
    trainer = fit(AdvancedProfiler(filename="calls", dump_stats=True))
    calls = {function: entry[0] for (_, _, function), entry in pstats.Stats("fit-calls-mine_loss.prof").stats.items()}
    assert calls["loss"] == 3
    assert "(loss)" in Path("fit-calls.txt").read_text()
    assert pickle.loads(pickle.dumps(trainer.profiler)).dump_stats


def test_torchs_follows_the_first_cycle_of_a_schedule():
    fit(PyTorchProfiler(filename="ops", schedule=torch.profiler.schedule(wait=1, warmup=1, active=2), row_limit=-1), 9)
    events = events_in("fit-ops.pt.trace.json")
    assert [events[name] for name in ("training_step", "mine/loss", "blocks.1.up (Linear)")] == [2, 2, 2]
    assert "aten::addmm" in Path("fit-ops.txt").read_text()


@pytest.mark.thorough
def test_torchs_writes_the_input_of_a_flame_graph():
    verbose = torch.profiler._ExperimentalConfig(verbose=True)  # Without it, torch leaves the file empty.
    fit(PyTorchProfiler(filename="ops", export_to_flame_graph=True, experimental_config=verbose), 1)
    assert "training_step" in Path("fit-ops.stack").read_text()


def test_a_failure_stops_torchs_profiler():
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            raise KeyError

    with pytest.raises(KeyError):
        ONE.trainer(profiler=PyTorchProfiler()).fit(Failing(), loader(ONE))
    assert not torch.autograd._profiler_enabled()
    with pytest.raises(ValueError, match="Did you mean 'record_shapes'"):
        PyTorchProfiler(record_shape=True)


def fit_with_trace(setup):
    fit(PyTorchProfiler(filename="ops"), 2, setup)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["disk", *DISTRIBUTED])
def test_each_rank_has_files_of_its_own(name):
    setup = Setup(name, 2 if name in DISTRIBUTED else 1)
    setup.run(fit_with_trace)
    counts = {path.name: events_in(path)["blocks.0 (Block)"] for path in Path().glob("*.trace.json")}
    assert counts == {f"fit-ops{rank}.pt.trace.json": 2 for rank in (["-0", "-1"] if setup.world == 2 else [""])}
