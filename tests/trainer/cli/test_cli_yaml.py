"""Where Fulmen's loader reads more, or says more, than PyYAML's own."""

import json
from pathlib import Path

import pytest

from fulmen.cli import yaml_io
from support.cli_models import run


def test_json_may_be_indented_with_tabs():
    value = {"model": {"lr": 1e-5, "names": ["a", "b"]}}
    assert yaml_io.read(json.dumps(value, indent="\t")).value == value


def test_an_anchor_may_be_defined_again():
    assert yaml_io.read("a: &x 1\nb: *x\nc: &x 2\nd: *x").value == {"a": 1, "b": 1, "c": 2, "d": 2}


def test_text_with_a_bom_keeps_its_nesting():
    assert yaml_io.read("\ufeffa: 1\nb: {c: 2}").value == {"a": 1, "b": {"c": 2}}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_an_encoding_that_pyyaml_does_not_read_is_refused_with_the_remedy(encoding, capsys):
    Path("run.yaml").write_text("model: {note: Blåbær}", encoding)
    with pytest.raises(SystemExit):
        run("--config=run.yaml")
    message = capsys.readouterr().err
    assert message.startswith("error: run.yaml, line 1: This is not UTF-8")
    assert message.endswith("Save the file as UTF-8.\n")


def test_a_merged_key_is_blamed_on_the_line_where_it_is_written(capsys):
    Path("run.yaml").write_text("model:\n  extra: &shared\n    widht: 2\n  <<: *shared\n")
    with pytest.raises(SystemExit):
        run("--config=run.yaml")
    assert capsys.readouterr().err.startswith("error: run.yaml, line 3: Unknown key 'model.widht'")


def test_of_several_merge_keys_the_first_wins():
    text = "a: &a {x: 1}\nb: &b {x: 2, y: 2}\nc: &c {y: 3, z: 3}\nall:\n  <<: *a\n  z: 4\n  <<: [*b, *c]\n"
    assert yaml_io.read(text).value["all"] == {"x": 1, "y": 2, "z": 4}
