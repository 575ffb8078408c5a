"""The layout that keeps Fulmen readable: who imports whom, how deep the stack is, and what an import costs."""

import ast
import inspect
import subprocess
import sys
import traceback

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.paths import ROOT


def nodes_in(*folders, at_run_time=False):
    """Every syntax node of the folders' files, with its place."""

    def walk(node):
        yield node
        for child in ast.iter_child_nodes(node):
            if not (at_run_time and isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)):
                yield from walk(child)

    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]
    assert paths
    for path in paths:
        for node in walk(ast.parse(path.read_text("utf-8"))):
            yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}", node


def imports_in(*folders, at_run_time=False):
    for place, node in nodes_in(*folders, at_run_time=at_run_time):
        if isinstance(node, ast.Import):
            yield from ((place, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((place, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def test_strategies_know_nothing_else_of_fulmen():
    own = [(place, name) for place, name in imports_in("strategies") if is_within(name, "fulmen")]
    assert [(place, name) for place, name in own if not is_within(name, "fulmen.strategies")] == []


def test_callbacks_import_the_trainer_for_type_checking_only():
    own = [(place, name) for place, name in imports_in("callbacks", at_run_time=True) if is_within(name, "fulmen")]
    assert [(place, name) for place, name in own if not is_within(name, "fulmen.strategies", "fulmen.callbacks")] == []


def test_no_import_is_relative_or_names_a_folder_or_lightning():
    banned = ("", "trainer", "strategies", "callbacks", "lightning", "pytorch_lightning")
    imports = imports_in("trainer", "strategies", "callbacks", "examples")
    assert [(place, name) for place, name in imports if name.split(".")[0] in banned] == []


def test_only_strategies_ask_which_strategy_runs():
    classes = {node.name for _, node in nodes_in("strategies") if isinstance(node, ast.ClassDef)}
    strategies = {name for name in classes if name.endswith("Strategy")}
    assert "DDPStrategy" in strategies
    assert [
        place
        for place, node in nodes_in("trainer", "callbacks")
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("isinstance", "issubclass")
        and strategies & {ast.unparse(part).rpartition(".")[2] for part in ast.walk(node.args[1])}
    ] == []


def test_callbacks_use_public_attributes_only():
    assert [
        (place, ast.unparse(node))
        for place, node in nodes_in("callbacks")
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and {"trainer", "pl_module", "module", "lightning_module"} & set(ast.unparse(node.value).split("."))
    ] == []


class Probe(L.Module):
    def __init__(self, automatic):
        super().__init__()
        self.automatic_optimization = automatic
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        callers = [frame for frame, _ in traceback.walk_stack(inspect.currentframe().f_back)]
        self.callers = [frame.f_code.co_name for frame in callers if is_within(frame.f_globals["__name__"], "fulmen")]
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("automatic", "options"),
    [
        (True, {}),
        (False, {}),
        (True, {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "gradient_clip_val": 1}),
    ],
)
def test_at_most_five_frames_lead_to_training_step(automatic, options):
    model = Probe(automatic)
    L.Trainer(accelerator="cpu", max_epochs=1, **options).fit(model, DataLoader([1, 2]))
    assert model.callers[-1] == "fit"
    assert len(model.callers) <= 5, model.callers


def test_importing_fulmen_loads_nothing_heavy():
    code = "import sys, fulmen; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True)
    heavy = {"tensorboard", "yaml", "lightning", "pytorch_lightning", "torchmetrics", "torch._dynamo"}
    assert "fulmen.trainer" in loaded.stdout.split()
    assert heavy & set(loaded.stdout.split()) == set()
