"""The manual: its pages have one shape, its links resolve, it names the whole interface, and the README runs."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import pytest

import fulmen as L
from fulmen.attributes import HasRanks, TrainerAttributes
from fulmen.checkpoints.io import FORMAT_VERSION
from fulmen.checks.signatures import hook_names
from fulmen.hooks import ModuleHooks
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    targets = re.findall(r"]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unnamed(names, page):
    """The names that the page never gives as inline code."""
    text = prose(ROOT / "docs" / page)
    return sorted(name for name in names if not re.search(rf"[`.]{name}[`(]", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "glossary.md"], ids=lambda page: page.name)
def test_a_page_starts_with_what_to_type_and_ends_with_its_limits(page):
    title, introduction, code, *_ = page.read_text("utf-8").split("\n\n")
    assert title.startswith("# ")
    assert len(introduction.split()) <= 60
    assert code.startswith("```")
    assert re.findall(r"^## (.+)", prose(page), flags=re.MULTILINE)[-1] == "Limits"


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(PAGES[0])) == set()


def test_the_reference_names_every_argument_method_and_property_of_the_trainer():
    arguments = inspect.signature(L.Trainer).parameters.keys() - {"unknown"}
    members = {**vars(HasRanks), **vars(TrainerAttributes), **vars(L.Trainer)}
    public = {
        name
        for name, value in members.items()
        if name[0] != "_" and (inspect.isfunction(value) or isinstance(value, property))
    }
    assert unnamed(arguments | public, "reference.md") == []


def test_the_architecture_page_names_every_package():
    folders = [ROOT / name for name in ("trainer", "strategies", "callbacks")]
    packages = {path.parent.name for folder in folders for path in folder.rglob("__init__.py")}
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    assert sorted(name for name in packages if not re.search(rf"\b{name}/", page)) == []


def test_every_hook_is_named():
    assert unnamed({*hook_names(ModuleHooks), *hook_names(L.Callback)}, "hooks.md") == []


def test_the_readme_example_learns_and_its_checkpoint_has_the_documented_format():
    pytest.importorskip("sklearn")
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), flags=re.DOTALL)[1]
    Path("example.py").write_text(example, "utf-8")
    trainer = runpy.run_path("example.py", run_name="__main__")["trainer"]
    assert trainer.callback_metrics["train_loss"] < 1.5  # guessing gives 2.3

    checkpoint = L.load_checkpoint(trainer.checkpoint_callback.best_model_path)
    keys = {*checkpoint, *checkpoint["fulmen"], *checkpoint["fulmen"]["ranks"][0]}
    assert unnamed(keys | dataclasses.asdict(trainer.progress).keys(), "checkpoints.md") == []
    assert f"format version {FORMAT_VERSION}*" in prose(ROOT / "docs" / "checkpoints.md")
