"""Config files as people save them, and what is said about faulty ones."""

from pathlib import Path

import pytest
import yaml

from fulmen.cli import yaml_io
from support.cli_models import Open, run

CLEAN = """\
model:
  lr: 0.001
  note: Blåbær
  options: {a: 1, b: 2}
  extra: {a: 1, b: 3}
trainer:
  max_epochs: 2
"""
ANCHORS = """\
model:
  lr: 0.001
  note: Blåbær
  options: &shared {a: 1, b: &two 2}
  extra: {<<: *shared, b: 3}
trainer: {max_epochs: *two}
"""
VARIANTS = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "exponent": CLEAN.replace("0.001", "1e-3").encode(),
    "anchors": ANCHORS.encode(),
    "dotted key": ("model.lr: 0.001\n" + CLEAN.replace("  lr: 0.001\n", "")).encode(),
    "empty sections": f"---\n{CLEAN}  callbacks:\n    - {{class_path: Callback, init_args: }}\ndata:\n---\n".encode(),
}


@pytest.fixture(autouse=True)
def own_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


def built_from(content, *args, **options):
    Path("run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return run("--config", "run.yaml", *args, **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it(name):
    cli = built_from(VARIANTS[name])
    assert cli.model.hparams == {**yaml.safe_load(CLEAN)["model"], "width": 5}
    assert (cli.trainer.max_epochs, cli.datamodule.batch_size) == (2, 4)


@pytest.mark.parametrize("content", ["", "# nothing\n", "trainer:", "trainer: {}\nmodel: null\n"])
def test_an_empty_file_keeps_the_defaults(content):
    cli = built_from(content)
    assert (cli.trainer.max_epochs, cli.model.hparams.lr) == (1, 0.1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "run.yaml is empty"), ("model: empty.yaml", "empty.yaml is empty"), ("trainer: {}", "run.yaml does not set")],
)
def test_a_missing_model_is_told_with_the_file_that_lacks_it(content, cause, capsys):
    Path("empty.yaml").write_text("# nothing")
    with pytest.raises(SystemExit):
        built_from(content, subclass_mode_model=True)
    message = capsys.readouterr().err
    assert "required: model" in message and cause in message, message


def test_a_non_breaking_space_in_text_is_kept():
    assert built_from("model: {note: 10\xa0km}").model.hparams.note == "10\xa0km"


def test_null_may_be_written_anywhere_and_left_out_where_the_annotation_allows_it():
    cli = built_from("model:\n  lr: null\n  extra:\n  options:\noptimizer:\ntrainer:\n  max_epochs:\n  callbacks:")
    assert (cli.model.hparams.lr, cli.model.hparams.extra, cli.trainer.max_epochs) == (None, None, None)
    built_from("trainer:\n  plugins:\n  model_registry:")  # as Lightning's --print_config=comments has them


def test_a_data_file_that_a_config_names_is_not_taken_for_a_part_of_it():
    Path("labels.yaml").write_text("lr:")
    assert built_from("model: {note: labels.yaml, lr: null}").model.hparams.note == "labels.yaml"


def test_a_blank_number_is_refused_in_a_sections_own_file(capsys):
    Path("net.yaml").write_text("width: 2\nlr:")
    with pytest.raises(SystemExit):
        built_from("model: net.yaml")
    assert 'net.yaml, line 2: Parser key "model.lr"' in capsys.readouterr().err


def test_sections_under_a_subcommand_and_in_files_beside_the_config():
    Path("configs").mkdir()
    Path("configs/net.yaml").write_text("lr: 1e-3\r\n", "utf-8-sig")
    Path("configs/all.yaml").write_text("fit:\n  model: {lr: 9}\nvalidate:\n  model: net.yaml\n  data:\ntest:\n")
    assert run("--config=configs/all.yaml", "validate", every_subcommand=True).model.hparams.lr == 0.001


def test_an_override_changes_one_use_of_an_anchor():
    hparams = built_from("model: {options: &x {a: 1}, extra: *x}", "--model.options.a=2").model.hparams
    assert (hparams.options, hparams.extra) == ({"a": 2}, {"a": 1})


def typed(values):
    return {name: (type(value), value) for name, value in values.items()}


def test_numbers_and_quoted_text_in_free_form_arguments_survive_saving():
    expected = {"a": 0.001, "b": "1e-3", "c": "true", "d": "007", "e": "x: y", "f": "2020-01-01", "g": "1:00:00"}
    text = "{a: 1e-3, b: '1e-3', c: \"true\", d: '007', e: 'x: y', f: 2020-01-01, g: 1:00:00}"
    config = f"model: {{class_path: Open, init_args: {{untyped: '1e-3'}}, dict_kwargs: {text}}}"
    for _ in range(2):
        cli = built_from(config, model=Open, subclass_mode_model=True)
        assert typed(cli.model.hparams) == typed({**expected, "untyped": "1e-3"})
        config = cli.parser.dump(cli.config)
    assert yaml.safe_load(config)["model"]["dict_kwargs"] == expected
    assert yaml.safe_load(yaml.safe_dump(cli.config.model.dict_kwargs)) == expected

    hparams = built_from(f"model: {{note: '1e-3', extra: {text}, options: {text}}}").model.hparams
    assert (typed(hparams.extra), typed(hparams.options)) == (typed(expected), typed(expected))
    assert (type(hparams.note), hparams.note) == (str, "1e-3")


def test_numbers_and_text_in_overrides():
    args = ["--model.lr=1e-3", "--model.extra", "1E-3", "--model.options.a=1e-3", "--model.options.b='1e-3'"]
    hparams = run(*args, "--model.note={epoch}").model.hparams
    assert (hparams.lr, hparams.extra, hparams.note) == (0.001, 0.001, "{epoch}")
    assert typed(hparams.options) == typed({"a": 0.001, "b": "1e-3"})
    path = "lightning.pytorch.callbacks.EarlyStopping"
    assert run("--model.note", path).model.hparams.note == path


STOPPING = "trainer:\n  callbacks:\n    - class_path: lightning.pytorch.callbacks.EarlyStopping\n      init_args:\n"
FAULTS = {
    "key": ("\ntrainer:\n  max_epoch: 3", "line 3: Unknown key 'trainer.max_epoch'. Did you mean 'max_epochs'?"),
    "section": ("modle:\n  lr: 3", "line 1: Unknown key 'modle'. Did you mean 'model'?"),
    "empty section": ("modle: {}", "line 1: Unknown key 'modle'"),
    "empty mapping": ("trainer:\n  loger: {}", "line 2: Unknown key 'trainer.loger'. Did you mean 'logger'?"),
    "inner key": (STOPPING + "        monitr: x", "line 5: ", "Unknown key 'monitr'. Did you mean 'monitor'?"),
    "old key": ("trainer: {gpus: 1}", "line 1: Unknown key 'trainer.gpus'. Use accelerator="),
    "registry": ("trainer:\n  model_registry: x", "line 2: ", "Fulmen has no model_registry"),
    "type": ("trainer:\n  max_epochs: many", "line 2: ", '"trainer.max_epochs": Expected one of int, null. Got: many'),
    "no value": ("model:\n  lr:\n  width: 2", "line 2: ", '"model.lr"', "It has no value"),
    "no inner value": ("optimizer:\n  class_path: SGD\n  init_args:\n    lr:", "line 4: ", '"lr"'),
    "no value in a list": (STOPPING + "        monitor: x\n        patience:", "line 6: ", "It has no value"),
    "inner type": (STOPPING + "        monitor: x\n        patience: []", "line 6: ", '"patience"'),
    "section's type": ("model: 3", 'line 1: Parser key "model": Expected a mapping'),
    "class": (STOPPING.replace("EarlyStopping", "TQDMProgresBar"), "line 2: ", "Did you mean 'TQDMProgressBar'?"),
    "no init_args": (STOPPING.replace("init_args:", "monitor: x"), "line 2: ", "Move the arguments under init_args"),
    "fixed class": ("model:\n  class_path: support.cli_models.Net", "line 2: ", "directly under model"),
    "base class": (STOPPING.replace("lightning.pytorch.callbacks.EarlyStopping", "torch.nn.Tanh"), "is no Callback"),
    "no space": ("\nmodel:\n  lr:0.3", "line 2: ", "a space after its colon"),
    "pasted": ("model:\n\xa0\xa0lr: 1", "line 2: The line is indented with non-breaking spaces"),
    "pasted after a colon": ("model:\n  lr:\xa01", "Line 2 has a non-breaking space (U+00A0)"),
    "pasted, not YAML": ("model:\n  lr:\xa01\n  width: 2", "Line 2 has a non-breaking space"),
    "pasted in a key": ("# a\xa0 b\nmodel:\n  note: 'a\xa0'\n  lr:\u200b 1", "Line 4 has a typographic space (U+200B)"),
    "pasted, no mapping": ("model:\xa0x", "Line 1 has a non-breaking space"),
    "aliased classes": (
        "trainer:\n  callbacks:\n  - &a {class_path: Callback}\n" + "  - *a\n" * 10_000,
        "1,000 classes",
    ),
    "aliased class names": (f"trainer.callbacks+: [&a Callback{', *a' * 10_000}]", "more than 1,000 classes"),
    "duplicate": ("model:\n  lr: 1\n  lr: 2", "line 3: The key 'lr' is already on line 2"),
    "tab": ("model:\n\tlr: 1", "line 2: YAML cannot take a tab"),
    "latin-1": ("model:\n  note: é".encode("latin-1"), "line 2: This is not UTF-8"),
    "list": ("- model", "A config is a mapping"),
    "large": ("#" * 2**20 + "\n", "1 MB at most"),
    "loop": ("config: run.yaml", "include each other"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_told_with_its_file_and_line(name, capsys):
    content, *expected = FAULTS[name]
    with pytest.raises(SystemExit, match="2"):
        built_from(content)
    message = capsys.readouterr().err
    assert message.startswith("error: run.yaml") and len(message.splitlines()) < 5, message
    assert all(part in message for part in expected), message


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["fit", "-c", "typo.yaml", "-c", "good.yaml"], "typo.yaml, line 2: Unknown key 'model.lrr'"),
        (["-c", "nested.yaml", "fit"], "nested.yaml, line 3: Unknown key 'model.lrr'"),
        (["fit", "-c", "outer.yaml"], "inner.yaml, line 1: Unknown key 'model.lrr'"),
        (["fit", "--optimizer", "twice.yaml"], "twice.yaml, line 2: The key 'class_path' is already on line 1"),
        (["fit", "-c", "good.yaml", "--model.lr=fast"], 'Parser key "model.lr"'),
        (["fit", "--model.widht=2"], "Unknown key 'model.widht'. Did you mean 'width'?"),
    ],
)
def test_the_right_file_is_blamed(args, expected, capsys):
    files = {"good": "model:\n  lr: 1", "typo": "model:\n  lrr: 1", "nested": "fit:\n  model:\n    lrr: 1"}
    files |= {"outer": "model: inner.yaml", "inner": "lrr: 1", "twice": "class_path: SGD\nclass_path: Adam"}
    for name, text in files.items():
        Path(f"{name}.yaml").write_text(text)
    with pytest.raises(SystemExit):
        run(*args)
    assert capsys.readouterr().err.startswith(f"error: {expected}")


def chain(link, count):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(count))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: " + "[" * 500_000, "nested more than|nesting depth"),
        (chain("[@]", 100), "nested more than"),
        (chain("[@, @, @, @, @, @, @, @, @]", 30), "expands to more than"),
        (chain("{<<: [@, @, @, @, @, @, @, @, @]}", 15), "expands to more than"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 1000}]", "expands to more than"),
        ("a: &a [*a]", "no complete &a"),
        ("a: !!python/name:print", "tag !!python/name:print is not read"),
        ("a: !!int x", "is no int"),
        ("a: 1\n---\nb: 2", "line 2: A second document"),
        ("a: 'open\nb: 2", "not valid YAML.*from line 1"),
        ("a: {{b}}", "put it in quotes"),
        ("a: \0", "not YAML text"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_beyond_reason_is_refused(text, expected):
    with pytest.raises(yaml_io.ConfigError, match=expected):
        yaml_io.read(text)


def test_ordinary_yaml_reads_as_pyyaml_reads_it():
    text = """
a: &a {x: 1, y: [yes, Off, ~, null, falsehood, -3, 1_000, 0x1F, 1.5, -.inf, 1.0e+3, '', "a\\tb", !!str 5, !!float 2]}
b: &b {x: 2, z: 3}
c: {<<: [*a, *b], z: 4}
1: |
  two
  lines
"""
    value = yaml_io.read(text).value
    assert value == yaml.safe_load(text) == yaml.safe_load(yaml_io.write(value))
