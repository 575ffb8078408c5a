"""The examples, run as scripts. test_packaging.py also runs the GPT, on several processes too."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fulmen as L
from support.paths import EXAMPLES

TINY = ["--accelerator=cpu", "--layers=1", "--width=32", "--batch-size=4", "--text=text.txt"]


@pytest.fixture
def run(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what the example sets is undone
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_the_classifier_passes_95_percent_on_held_out_digits(run):
    assert run("classifier.py")["trainer"].callback_metrics["test_accuracy"] > 0.95


def test_the_gpt_learns_a_text_from_windows_and_resumes(run, capsys):
    Path("text.txt").write_text("Blåbær på fjellet.\n" * 100, encoding="utf-8-sig", newline="\r\n")
    run("gpt.py", *TINY, "--max-steps=100", "--dropout=0.1")
    output = capsys.readouterr().out
    assert float(re.search(r"Validation loss: (\S+)", output)[1]) < 0.5
    assert "Blåbær på fjellet.\n" in output
    first = L.load_checkpoint("lightning_logs/version_0/final.ckpt")
    assert set(first["hyper_parameters"]["alphabet"]) == set("Blåbær på fjellet.\n")
    torch.testing.assert_close(first["state_dict"]["head.weight"], first["state_dict"]["characters.weight"])

    run("gpt.py", *TINY, "--max-steps=103", "--precision=bf16-mixed", "--resume=lightning_logs/version_0/final.ckpt")
    second = L.load_checkpoint("lightning_logs/version_1/final.ckpt")
    assert second["global_step"] == 103
    torch.testing.assert_close(second["state_dict"], first["state_dict"], rtol=0, atol=0.01)


def test_the_gpt_learns_the_same_when_it_is_offloaded_to_disk(run):
    Path("text.txt").write_text("offload " * 100)
    for flags in ([], ["--offload-to=scratch"]):
        run("gpt.py", *TINY, "--max-steps=3", *flags)
    plain, offloaded = (L.load_checkpoint(f"lightning_logs/version_{n}/final.ckpt")["state_dict"] for n in (0, 1))
    torch.testing.assert_close(offloaded, plain)
    assert Path("scratch").is_dir()


def test_the_gpt_trains_on_the_shortest_text_that_it_accepts(run):
    Path("text.txt").write_text("ab" * 325)
    run("gpt.py", *TINY, "--max-steps=1")
    assert L.load_checkpoint("lightning_logs/version_0/final.ckpt")["global_step"] == 1


@pytest.mark.parametrize(
    ("content", "message"), [(b"a" * 649, "too short.*at least 650"), (b"\xff\xfe", "as UTF-8"), (None, "Cannot read")]
)
def test_the_gpt_says_what_is_wrong_with_a_text(run, content, message):
    if content is not None:
        Path("text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("gpt.py", *TINY)


@pytest.mark.thorough
@pytest.mark.parametrize("command", ["classifier.py", "gpt.py", "gan.py", "cascade_diffusion.py --sweep=snapshots"])
def test_check_finds_nothing_in_an_example(run, monkeypatch, command):
    def check(trainer, *args, **kwargs):
        sys.exit(trainer.check(*args, **kwargs))

    monkeypatch.setattr(L.Trainer, "fit", check)
    with pytest.raises(SystemExit) as ending:
        run(*command.split())
    assert not ending.value.code.findings and not ending.value.code.not_checked
    assert not Path("lightning_logs").exists() and not Path("snapshots").exists()


@pytest.mark.thorough
def test_the_small_gpt_learns_from_the_stored_logits(run, capsys, monkeypatch):
    Path("text.txt").write_text("Blåbær på fjellet.\n" * 100, encoding="utf-8")
    monkeypatch.syspath_prepend(EXAMPLES)
    run("distill_gpt.py", "--accelerator=cpu", "--text=text.txt", "--teacher-steps=40", "--student-steps=40")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^(?:Teacher|Student \w+): (\S+)$", output, re.MULTILINE)]
    assert len(losses) == 3 and max(losses) < 0.7 and losses[1] != losses[2]
    assert float(re.search(r"Stored (\S+) bytes", output)[1]) < 1.3 * (8 * 4 + 4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "command", ["distill.py --epochs=1", "distill_gpt.py --teacher-steps=6 --student-steps=6 --text=text.txt"]
)
def test_check_finds_nothing_in_teachers_and_students(run, monkeypatch, command):
    reports, fit = [], L.Trainer.fit

    def check_and_fit(trainer, *args):
        reports.append(trainer.check(*args))
        fit(trainer, *args)

    Path("text.txt").write_text(" ".join(str(number**2) for number in range(2000)))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(L.Trainer, "fit", check_and_fit)
    run(*command.split())
    assert len(reports) > 1 and not any(report.findings or report.not_checked for report in reports)
