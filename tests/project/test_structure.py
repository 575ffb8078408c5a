"""The layout that keeps Fulmen readable: small folders, plain names, a shallow stack, and a light import."""

import ast
import graphlib
import inspect
import subprocess
import sys
import traceback

import pytest
import torch
from torch.utils.data import DataLoader

import fulmen as L
from support.paths import ROOT

SOURCE = ("trainer", "strategies", "callbacks")
MOST_ENTRIES = 22


def python_files(*folders):
    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]
    assert paths
    return paths


def entries(folder):
    return {path.name for path in folder.iterdir() if path.name != "__pycache__" and not path.name.startswith(".")}


def nodes_in(*folders):
    """Every syntax node of the folders' files, with its place."""
    for path in python_files(*folders):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield f"{path.relative_to(ROOT).as_posix()}:{getattr(node, 'lineno', 0)}", node


def imports_in(*folders):
    for place, node in nodes_in(*folders):
        if isinstance(node, ast.Import):
            yield from ((place, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((place, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def places_that_use(owner, attribute, *folders):
    """Where the code says `owner.attribute`, also as part of `self._owner.attribute`."""
    return [
        place
        for place, node in nodes_in(*folders)
        if isinstance(node, ast.Attribute)
        and node.attr == attribute
        and ast.unparse(node.value).rpartition(".")[2].lstrip("_") == owner
    ]


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


# Folders and files


def test_no_folder_is_crowded():
    folders = {path.parent for path in python_files(*SOURCE, "tests")}
    sizes = {folder.relative_to(ROOT).as_posix(): len(entries(folder) - {"fixtures"}) for folder in folders}
    assert {folder: size for folder, size in sizes.items() if size > MOST_ENTRIES} == {}


def test_the_source_links_mirror_the_installed_package():
    expected = {name: ROOT / "trainer" / name for name in entries(ROOT / "trainer")}
    expected |= {name: ROOT / name for name in ("strategies", "callbacks")}
    links = ROOT / ".src" / "fulmen"
    targets = {name: (links / name).resolve() for name in entries(links)}
    assert targets == {name: path.resolve() for name, path in expected.items()}


def test_pyproject_lists_every_package():
    tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in python_files(*SOURCE)}
    packages = [f"fulmen.{folder}".replace("fulmen.trainer", "fulmen") for folder in folders]
    assert sorted(listed) == sorted(packages)


def test_no_test_file_imports_another():
    imports = imports_in("tests")
    assert [(place, name) for place, name in imports if any(part.startswith("test_") for part in name.split("."))] == []


def test_no_test_folder_is_a_package():
    """As a package, tests/trainer would compete with the source folder for its name."""
    packages = [path.parent for path in python_files("tests") if path.name == "__init__.py"]
    assert [folder for folder in packages if not folder.is_relative_to(ROOT / "tests" / "support")] == []


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["fulmen", *(parts[1:] if parts[0] == "trainer" else parts)]).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """import-linter holds the layers. This looks inside them, and sees that its exceptions are only for annotations."""
    paths = {module_name(path): path for path in python_files(*SOURCE)}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        tree = ast.parse(path.read_text("utf-8"))
        blocks = [node for node in tree.body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)]
        for_types = {node for block in blocks for node in block.body}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom) and node.module in paths:
                for alias in node.names:
                    names_trainer_or_module = node in for_types and alias.name in ("Trainer", "Module")
                    is_lazy_plan = name == "fulmen.trainer" and is_within(node.module, "fulmen.planner")
                    if not (names_trainer_or_module or is_lazy_plan):
                        submodule = f"{node.module}.{alias.name}"
                        graph[name].add(submodule if submodule in paths else node.module)
    assert "fulmen.loops.fit" in graph["fulmen.trainer"]
    graphlib.TopologicalSorter(graph).prepare()  # raises an error that lists the circle


# Names, and who may use what


def test_no_variable_is_named_each_or_own():
    nodes = list(nodes_in(*SOURCE, "examples", "benchmarks"))
    variables = [(place, node.id) for place, node in nodes if isinstance(node, ast.Name)]
    arguments = [(place, node.arg) for place, node in nodes if isinstance(node, ast.arg)]
    assert [(place, name) for place, name in variables + arguments if name in ("each", "own")] == []


def test_no_import_is_relative_or_names_a_folder_or_lightning():
    banned = ("", "trainer", "strategies", "callbacks", "lightning", "pytorch_lightning")
    imports = imports_in(*SOURCE, "examples")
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


@pytest.mark.parametrize("attribute", ["run", "session"])
def test_callbacks_leave_the_trainers_internal_state_alone(attribute):
    assert places_that_use("trainer", attribute, "callbacks") == []


def test_code_says_which_group_of_the_mesh_it_means():
    """`strategy.group` is for users. The source chooses between `strategy.mesh.data` and `strategy.mesh.world`."""
    places = places_that_use("strategy", "group", *SOURCE)
    assert [place for place in places if not place.startswith("strategies/base.py:")] == []


# What a run and an import cost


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
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True)
    loaded = set(done.stdout.split())
    heavy = {"tensorboard", "yaml", "lightning", "pytorch_lightning", "torchmetrics", "torch._dynamo"}
    assert "fulmen.trainer" in loaded
    assert heavy & loaded == set()
    assert [name for name in loaded if is_within(name, "fulmen.planner", "fulmen.cli", "fulmen.fabric")] == []
