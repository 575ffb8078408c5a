"""`Trainer.check` on one process: it names each planted mistake, raises no false alarm, and leaves no trace."""

import contextlib
import copy
import random
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import fulmen as L
from support.matrix import Setup
from support.models import mistakes
from support.models.mistakes import Ordinary, Validated, loader

ONE = Setup("auto", 1)


def check(model, data=None, **options):
    return ONE.trainer(**{"max_epochs": 2, **options}).check(model, loader() if data is None else data, verbose=False)


@pytest.mark.parametrize(
    ("kind", "level", "words"),
    [
        (mistakes.NoReturn, "error", ["returned no loss", "return loss"]),
        (mistakes.OtherParameters, "error", ["optimizer holds other parameters"]),
        (mistakes.DetachedLoss, "error", ["no parameter gets a gradient", "detach()"]),
        (mistakes.RewrappedLoss, "error", ["no parameter gets a gradient"]),
        (mistakes.DetachedFeatures, "warning", ["blocks.0.linear.weight", "got no gradient"]),
        (mistakes.ForgottenHead, "error", ["in no optimizer, so they never change: head.weight, head.bias."]),
        (mistakes.PlainList, "error", ["extra", "nn.ModuleList"]),
        (mistakes.CountsSteps, "error", ["A resume loses CountsSteps.steps,"]),
        (mistakes.NoBuffer, "error", ["A resume loses NoBuffer.centre,", "register_buffer"]),
        (mistakes.ForgetfulCallback, "error", ["A resume loses Decay.factor,", "state_dict"]),
        (mistakes.SoftmaxOverBatch, "error", ["leak", "log_softmax at mistakes.py"]),
        (mistakes.NotBatchFirst, "error", ["leak", "rnn (GRU)", "batch_first=True"]),
        (mistakes.AttentionOverBatch, "error", ["leak", "matmul at mistakes.py"]),
        (mistakes.ViewForTranspose, "error", ["leak", "[8, 5, 6] to [5, 8, 6]", "transpose"]),
        (mistakes.Broadcasts, "warning", ["leak", "sub at mistakes.py"]),
        (mistakes.SummedLoss, "warning", ["is a sum over the batch"]),
        (mistakes.Misspelt, "error", ["Did you mean 'on_train_epoch_end'"]),
        (mistakes.Raises, "error", ["training_step raised, at mistakes.py", "shapes cannot be multiplied"]),
        (mistakes.NeverSteps, "error", ["nothing steps the optimizer"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_mistake_is_named_and_nothing_else(kind, level, words):
    torch.manual_seed(0)
    report = check(kind())
    assert [finding.level for finding in report.findings] == [level], report
    assert [word for word in words if word not in str(report)] == [], report
    assert report.ok == (level == "warning")


def test_a_sum_is_an_error_where_batches_are_averaged():
    report = check(mistakes.SummedLoss(), accumulate_grad_batches=4)
    assert "blocks.0.linear.weight, like all others, is 1/4" in report.errors[0].message


def test_workers_that_read_one_stream_are_named():
    report = check(Ordinary(), DataLoader(mistakes.Unsplit(), batch_size=8, num_workers=2), max_steps=20)
    assert [finding.message for finding in report.errors] == [
        "Workers 0 and 1 of the training loader yield the same data."
    ]


class Noisy(Dataset):
    def __init__(self):
        self.samples, self.generator = mistakes.samples(), np.random.default_rng(0)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x, y = self.samples[index]
        return x + self.generator.normal(), y


@pytest.mark.thorough
def test_workers_with_copies_of_one_generator_are_named():
    report = check(Ordinary(), DataLoader(Noisy(), batch_size=8, num_workers=2, persistent_workers=True))
    assert "Every worker has a copy of the generator Noisy.generator" in str(report)


def test_all_findings_come_at_once():
    class Several(mistakes.Misspelt, mistakes.ForgottenHead, mistakes.NotBatchFirst, mistakes.CountsSteps):
        def validation_epoch_end(self, outputs):
            pass

    text = " ".join(finding.message for finding in check(Several()).errors)
    for words in ("on_train_epoch_ends", "validation_epoch_end", "no optimizer", "Several.steps", "gru"):
        assert words in text


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 3}], ids=str)
@pytest.mark.parametrize("kind", [Ordinary, mistakes.Mixup, mistakes.Contrastive])
def test_no_false_alarm(kind, options):
    torch.manual_seed(0)
    report = check(kind(), **options)
    assert report.ok and not report.not_checked, report
    assert kind is not Ordinary or not report.findings, report


class Awkward(Validated):
    """deepcopy refuses it, a hook has it in its closure, and a part is frozen."""

    def __init__(self):
        super().__init__()
        self.lock, self.outputs = threading.Lock(), []
        self.scaled = self.head.weight * 2
        self.blocks[0].linear.requires_grad_(False)
        self.head.register_forward_hook(lambda layer, inputs, output: self.outputs.append(len(output)))

    def on_train_epoch_end(self):
        torch.save(self.state_dict(), "module.pt")


class Diary(L.Callback):
    def __init__(self, path):
        self.path, self.batches = path, 0

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.batches += 1
        with contextlib.suppress(Exception), open(self.path, "a") as file:
            file.write("A batch\n")


def test_check_leaves_no_trace_and_fit_after_it_is_the_same(tmp_path, monkeypatch, capsys):
    def run(checks):
        L.seed_everything(0, verbose=False)
        model, diary = Awkward(), Diary(tmp_path / "diary.txt")
        train = DataLoader(Noisy(), batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1))
        callbacks = [
            diary,
            L.callbacks.SkipSpikes(),
            L.callbacks.EMA(),
            L.callbacks.ModelCheckpoint("saved", every_n_train_steps=1),
        ]
        logger = L.loggers.CSVLogger("logs")
        trainer = L.Trainer(max_epochs=2, callbacks=callbacks, logger=logger, log_every_n_steps=1, accelerator="cpu")
        if checks:
            attributes = [dict(vars(owner)) for owner in (model, trainer, *callbacks)]
            states = copy.deepcopy([callback.state_dict() for callback in callbacks])
            capsys.readouterr()
            report = trainer.check(model, train, loader(16))
            assert capsys.readouterr().out == f"{report}\n"
            assert report.ok, report
            assert "Diary, since it would write to" in str(report) and "Awkward.on_train_epoch_end" in str(report)
            assert list(tmp_path.iterdir()) == []
            assert attributes == [vars(owner) for owner in (model, trainer, *callbacks)]
            assert [callback.state_dict() for callback in callbacks] == states
            assert model.outputs == [] and all(parameter.grad is None for parameter in model.parameters())
        trainer.fit(model, train, loader(16))
        return model.state_dict(), (diary.batches, model.outputs, random.random(), np.random.rand(), logger.version)

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        weights, rest = run(checks=True)
    Path("alone").mkdir()
    monkeypatch.chdir("alone")
    expected_weights, expected_rest = run(checks=False)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert rest == expected_rest


class Data(L.DataModule):
    def setup(self, stage):
        self.samples = mistakes.samples()

    def train_dataloader(self):
        return DataLoader(self.samples, batch_size=8, shuffle=True)


class Deferred(Ordinary):
    def __init__(self):
        L.Module.__init__(self)

    def configure_model(self):
        self.blocks, self.head = nn.Sequential(mistakes.Block(), mistakes.Block()), nn.Linear(6, 3)


def test_modules_without_weights_stay_so():
    with torch.device("meta"):
        on_meta = Ordinary()
    deferred, data = Deferred(), Data()
    for model in (on_meta, deferred):
        report = Setup("offload", 1).trainer().check(model, data, verbose=False)
        assert not report.findings and not report.not_checked, report
    assert on_meta.head.weight.is_meta and not list(deferred.parameters()) and not hasattr(data, "samples")


def test_a_model_too_large_for_one_device_is_said_to_be_unchecked(monkeypatch):
    monkeypatch.setattr("fulmen.checks.trials.comparison.free_memory", lambda device: 1000)
    report = Setup("offload", 1).trainer().check(Ordinary(), loader(), verbose=False)
    assert report.ok and "A resumed run goes on exactly." in report.passed
    assert ["too large for one device" in text for text in report.not_checked] == [True, True]


def test_a_generator_is_not_used_up():
    batches = (batch for batch in list(loader()))
    report = check(Ordinary(), batches)
    assert "can be read only once" in report.not_checked[0]
    assert len(list(batches)) == 12


def test_an_optimizer_from_outside_is_not_stepped():
    model = Ordinary()
    optimizer = torch.optim.Adam(model.parameters())

    class Outside(Ordinary):
        def configure_optimizers(self):
            return optimizer

    model.__class__ = Outside
    report = check(model)
    assert report.ok and "from a variable outside it" in report.not_checked[0]


def test_a_layer_from_outside_keeps_no_gradient():
    class Outside(Ordinary):
        def forward(self, x):
            return model.head(self.features(x))

    model = Outside()
    report = check(model)
    assert report.ok and "through a variable outside it" in report.not_checked[0]
    assert model.head.weight.grad is None


def test_a_failure_at_the_end_of_an_epoch_is_found():
    class Late(Validated):
        def on_train_epoch_end(self):
            self.trainer.callback_metrics["val_los"]

    report = ONE.trainer(max_epochs=3).check(Late(), loader(800), loader(16), verbose=False)
    assert "on_train_epoch_end raised" in str(report.findings[0]) and "val_los" in str(report.findings[0])


def test_a_monitor_that_is_never_logged_is_named():
    trainer = ONE.trainer(callbacks=[L.callbacks.EarlyStopping("val_los")])
    [finding] = trainer.check(Validated(), loader(800), loader(16), verbose=False).findings
    assert "EarlyStopping monitors 'val_los'" in finding.message and "'val_loss'" in finding.remedy


def test_a_loss_that_is_not_finite_is_named_with_its_sample():
    data = loader()
    data.dataset.tensors[0][11] = torch.inf
    model = Ordinary().eval()
    [finding] = check(model, data).errors
    assert "sample 11" in finding.message and "fulmen-check-" not in finding.message
    assert len(finding.message.splitlines()) > 2


def test_a_mean_over_weights_needs_num_items_where_batches_are_averaged():
    class Weighted(Ordinary):
        counts = False

        def training_step(self, batch, batch_idx):
            (x, y), weights = batch, torch.tensor([1.0, 2.5, 7.0])
            loss = nn.functional.cross_entropy(self(x), y, weights)
            return {"loss": loss, "num_items": weights[y].sum()} if self.counts else loss

    torch.manual_seed(0)
    model = Weighted()
    assert not check(model).findings
    assert "num_items" in check(model, accumulate_grad_batches=2).warnings[0].remedy
    model.counts = True
    assert not check(model, accumulate_grad_batches=2).findings


def test_each_of_several_optimizers_must_train():
    class Two(Ordinary):
        def configure_optimizers(self):
            second = self.head if self.holds_head else nn.Linear(6, 3)
            return torch.optim.Adam(self.blocks.parameters()), torch.optim.SGD(second.parameters(), lr=0.1)

    model = Two()
    model.holds_head = True
    report = Setup("offload", 1).trainer().check(model, loader(), verbose=False)
    assert not report.findings and not report.not_checked, report
    model.holds_head = False
    assert "Optimizer 1 (SGD) trains nothing" in check(model).errors[0].message


def test_layers_that_wait_for_their_turn_are_no_error():
    class Staged(Ordinary):
        def features(self, x):
            features = super().features(x)
            return features if self.global_step >= self.start else features.detach()

    model = Staged()
    model.start = 8
    assert not check(model).findings
    model.start = 1000
    assert [finding.level for finding in check(model).findings] == ["warning"]


def test_pruning_raises_no_false_alarm():
    report = check(Ordinary(), callbacks=[L.callbacks.ModelPruning("l1_unstructured", amount=0.3)])
    assert not report.findings and not report.not_checked, report


def test_it_checks_a_resume_from_a_checkpoint():
    trainer = ONE.trainer(max_epochs=3, callbacks=[L.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1)])
    trainer.fit(Ordinary(), loader())
    report = trainer.check(Ordinary(), loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert not report.findings and not report.not_checked, report
    report = trainer.check(mistakes.NotBatchFirst(), loader(), ckpt_path="saved/epoch=0.ckpt", verbose=False)
    assert "rnn.weight_ih_l0" in report.errors[0].message
