"""PostHocEMA on one process: the arithmetic, what a snapshot holds, sweeps and exports."""

import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA, PostHocEMA, reconstruct_ema, sweep_ema
from fulmen.callbacks.averages.posthoc.profiles import Profile, coefficients, decay_at, exponent_of, misfit
from fulmen.cli.main import main
from fulmen.strategies.common.errors import ConfigurationError
from support.matrix import Setup, assert_close
from support.models.posthoc import BATCH, NETWORKS, Cascade, X, plain_loop, power_mean, relative_error, tracked

ONE = Setup("auto", 1)
LOADER = DataLoader(X, BATCH)
VALIDATION = DataLoader(X[:24], BATCH)


def fit(model, steps, *callbacks, every_n_steps=2, precision="32-true", **options):
    posthoc = PostHocEMA("snapshots", every_n_steps=every_n_steps, **options)
    trainer = ONE.trainer(max_steps=steps, callbacks=[posthoc, *callbacks], precision=precision)
    trainer.fit(model, LOADER)
    return trainer, posthoc


class History(L.Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.states.append(copy.deepcopy(pl_module.state_dict()))

    def mean(self, key, sigma_rel):
        return power_mean([state[key] for state in self.states], sigma_rel)


# The arithmetic


def test_worked_values():
    assert list(map(exponent_of, (0.05, 0.10, 0.15))) == pytest.approx([16.972199, 6.937204, 3.557869], abs=1e-6)
    decays = [decay_at(step, exponent_of(0.10)) for step in (1, 2, 10, 1000)]
    assert decays == pytest.approx([0, 0.00408003, 0.43332472, 0.99209027], abs=1e-8)
    stored = [Profile(step, width) for step in (500, 1000) for width in (0.05, 0.10)]
    expected = [0.00013575, -0.00242663, 0.34296904, 0.65932184]
    assert coefficients(stored, Profile(1000, 0.075)) == pytest.approx(expected, abs=1e-8)
    assert exponent_of(0.2887) == pytest.approx(0, abs=0.01)  # the plain mean


def test_the_expected_error_is_that_of_a_random_walk():
    walk = torch.randn(100, 20_000, generator=torch.Generator().manual_seed(0)).cumsum(0)
    stored, target = [Profile(step, width) for step in (50, 100) for width in (0.05, 0.10)], Profile(100, 0.2)
    factors = coefficients(stored, target)
    mixed = sum(x * power_mean(walk[:step], width) for x, (step, width) in zip(factors, stored, strict=True))
    wanted = power_mean(walk, 0.2)
    measured = float((mixed - wanted).norm() / (walk[-1] - wanted).norm())
    assert misfit(stored, factors, target) == pytest.approx(measured, rel=0.03)


def test_a_bad_fit_warns_and_a_good_one_does_not():
    fit(Cascade(), 40, every_n_steps=40)
    with pytest.warns(UserWarning, match=r"1 snapshot.* fit sigma_rel=0.25 at step 40 badly"):
        reconstruct_ema("snapshots", 0.25)
    fit(Cascade(), 40)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reconstruct_ema("snapshots", 0.25)


def test_similar_widths_do_not_magnify_rounding_errors():
    model, history = Cascade(), History()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=1e-3)
    fit(model, 120, history, every_n_steps=3, sigma_rels=(0.2, 0.25, 0.28))
    state, live = reconstruct_ema("snapshots", 0.075), history.states[-1]
    assert relative_error(state, {key: history.mean(key, 0.075) for key in live}, live) < 0.05
    with pytest.warns(UserWarning, match="badly"):
        reconstruct_ema("snapshots", 0.01)


def test_steps_and_widths_by_sub_network():
    fit(Cascade(), 36, modules=NETWORKS)
    history = plain_loop(Cascade(), 36)
    at_twelve = reconstruct_ema("snapshots", 0.1, step={"a": 8, "b": 4})
    assert_close(dict(at_twelve), tracked(history[:12], 0.1))
    assert at_twelve["a.0.2.weight"] is at_twelve["b.1.2.weight"]
    mixed = reconstruct_ema("snapshots", {"a": 0.05, "b": 0.1}, step=8)
    assert_close(mixed["a.gain"], tracked(history[:12], 0.05)["a.gain"])
    assert_close(mixed["b.0.0.bias"], tracked(history[:22], 0.1)["b.0.0.bias"])
    with pytest.raises(ConfigurationError, match=r"step=20\. Give one of the stored steps: 2, 4, .*'b' itself"):
        reconstruct_ema("snapshots", 0.1, step=20)
    with pytest.raises(ConfigurationError, match="no width for the sub-network 'b'"):
        reconstruct_ema("snapshots", {"a": 0.1})
    with pytest.raises(ConfigurationError, match="step names 'c'"):
        reconstruct_ema("snapshots", 0.1, step={"c": 2})


# What a snapshot holds


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


class Mixed(L.Module):
    """`late` is frozen for 25 steps, and `base` for good."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.late, self.norm, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), Noted(4, 1)
        self.base.requires_grad_(False)
        self.late.requires_grad_(False)
        self.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
        self.nothing = nn.Parameter(torch.ones(0, 2))

    def on_train_batch_end(self, *_):
        self.late.requires_grad_(self.global_step >= 25)
        self.last.note = f"step {self.global_step}"

    def training_step(self, batch, batch_idx):
        return (self.last(self.norm(self.late(self.base(batch)))) - batch[:, :1] * self.phase.abs()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


@pytest.mark.parametrize("average_buffers", [False, True])
def test_buffers_frozen_and_complex_weights_and_extra_state(average_buffers):
    model, history = Mixed(), History()
    fit(model, 41, history, average_buffers=average_buffers)
    state = reconstruct_ema("snapshots", 0.15)
    averaged = ["late.weight", "phase", "last.weight", *(["norm.running_mean"] if average_buffers else [])]
    for key in averaged:
        expected = history.mean(key, 0.15)
        assert (state[key] - expected).norm() < 0.01 * (history.states[-1][key] - expected).norm()
    for key in ("base.weight", "norm.num_batches_tracked", *([] if average_buffers else ["norm.running_mean"])):
        assert torch.equal(state[key], model.state_dict()[key])
    other = Mixed()
    other.load_state_dict(state)
    assert other.last.note == "step 41"
    # The frozen weights are on disk once with `late`, and once without.
    assert sum("base.weight" in load_file(file) for file in Path("snapshots").rglob("*.safetensors")) == 2


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(renamed=state.pop("head.bias")), r"averaged weight 'head\.bias'"),
        (lambda state: state.update(note=Path), "cannot hold"),
        (lambda state: state.update(marked=torch.ones(2).as_subclass(Marked)), "cannot hold"),
    ],
)
def test_a_state_dict_that_no_snapshot_can_hold_is_refused_after_one_step(change, message):
    model = Cascade()
    model.register_state_dict_post_hook(lambda module, state, *_: change(state))
    with pytest.raises(ConfigurationError, match=message):
        fit(model, 9, every_n_steps=8)
    assert model.global_step == 1


def test_a_compiled_sub_network_and_a_lazy_one_that_has_not_run():
    model = Cascade(only="a", shares=False)
    model.a, model.b = torch.compile(model.a, backend="eager"), nn.LazyLinear(3)
    model.loss = lambda turn, x: model.a._orig_mod(x).square().mean()
    trainer, posthoc = fit(model, 6)
    state = reconstruct_ema("snapshots", 0.05)
    assert "b.weight" not in state
    with posthoc.averaged():
        assert torch.equal(state["a.0.0.weight"], model.a._orig_mod[0][0].weight)
    assert len(sweep_ema(trainer, model, "snapshots", VALIDATION, sigma_rels=[0.1]).table) == 1


def test_low_precision_weights_are_averaged_in_float32():
    class Low(Cascade):
        def loss(self, turn, x):
            return super().loss(turn, x.bfloat16())

    model, history = Low(), History()
    fit(model, 12, history, precision="bf16-true")
    state = reconstruct_ema("snapshots", 0.1)
    assert state["head.weight"].dtype == torch.float32
    assert_close(state["head.weight"], history.mean("head.weight", 0.1), tolerance=1e-6)
    model.load_state_dict(state)


def test_a_large_tensor_is_added_up_in_blocks_and_split_over_files(monkeypatch):
    monkeypatch.setattr("fulmen.callbacks.averages.posthoc.writer._FILE_BYTES", 200)
    fit(Cascade(), 20, every_n_steps=4)
    assert len(list(Path("snapshots").glob("*/step-00000008/*.safetensors"))) > 3
    whole = reconstruct_ema("snapshots", 0.075)
    monkeypatch.setattr("fulmen.callbacks.averages.posthoc.reconstruct._BLOCK_ELEMENTS", 7)
    assert_close(reconstruct_ema("snapshots", 0.075), whole, tolerance=0)


def test_a_sub_network_that_has_not_been_trained_keeps_its_weights():
    model = Cascade(only="a", shares=False)
    fit(model, 30, modules=NETWORKS)
    history = plain_loop(Cascade(only="a", shares=False), 30)
    state = reconstruct_ema("snapshots", 0.075)
    assert relative_error(state, tracked(history, 0.075, shares=False), history[-1][1]) < 0.01
    assert torch.equal(state["b.0.0.weight"], model.b[0][0].weight)


def test_tracked_widths_in_checkpoints_beside_an_ema():
    model, history = Cascade(), History()
    trainer, posthoc = fit(model, 9, history, EMA(0.5))
    trainer.save_checkpoint("last.ckpt")
    wide = Cascade.load_from_checkpoint("last.ckpt", ema="posthoc-0.1")
    assert_close(wide.head.weight, history.mean("head.weight", 0.1))
    with trainer.callbacks[2].averaged():
        assert torch.equal(Cascade.load_from_checkpoint("last.ckpt", ema=True).head.weight, model.head.weight)
    assert_close(
        pickle.loads(pickle.dumps(posthoc)).state_dict()["profiles"][1]["parameters"]["head.weight"], wide.head.weight
    )
    with pytest.raises(ConfigurationError, match=r"0\.2 is not tracked"):
        posthoc.averaged(0.2)
    with pytest.raises(ConfigurationError, match=r"the widths \(0.05, 0.1\)"):
        ONE.trainer(callbacks=[PostHocEMA("snapshots", (0.05, 0.2))]).fit(Cascade(), LOADER, ckpt_path="last.ckpt")


def test_evaluation_uses_the_live_weights_unless_asked():
    model = Cascade()
    trainer, posthoc = fit(model, 9, sigma_rels=(0.2, 0.05))
    live = ONE.trainer().validate(model, VALIDATION, verbose=False)
    assert trainer.validate(model, VALIDATION, verbose=False) == live
    posthoc.evaluate = True
    averaged = trainer.validate(model, VALIDATION, verbose=False)
    model.load_state_dict(reconstruct_ema("snapshots", 0.2))
    assert averaged == ONE.trainer().validate(model, VALIDATION, verbose=False) != live


def test_a_trial_run_writes_nothing_and_a_plan_counts_each_width():
    ONE.trainer(fast_dev_run=True, callbacks=[PostHocEMA("snapshots", every_n_steps=1)]).fit(Cascade(), LOADER)
    assert ONE.trainer(callbacks=[PostHocEMA("snapshots", every_n_steps=1)]).check(Cascade(), LOADER).ok
    assert not Path("snapshots").exists()

    def plan(*callbacks):
        return str(ONE.trainer(callbacks=callbacks).plan(Cascade(), X[:4], verbose=False))

    assert plan(PostHocEMA("snapshots")) == plan(EMA(), EMA(name="other", evaluate=False)) != plan(EMA())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma_rels": (0.05, 0.999)}, r"sigma_rels\[1\]=0.999 is out of range"),
        ({"sigma_rels": (0.0,)}, r"=0.0 is out of range"),
        ({"sigma_rels": (0.1, 0.1)}, "different widths"),
        ({"sigma_rels": ()}, "different widths"),
        ({"every_n_steps": 0}, "every_n_steps=0"),
        ({"dirpath": None}, "dirpath=None"),
        ({"update_every": 10}, "follow every step"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigurationError, match=message):
        PostHocEMA(**{"dirpath": "snapshots", **options})


# Sweeps


class Noisy(Cascade):
    fails = False

    def configure_callbacks(self):
        return EMA(0.5)

    def validation_step(self, batch, batch_idx):
        assert not self.fails
        self.log_dict({"noise": torch.rand(()), "gain": self.a.gain})


def test_a_sweep_gives_a_table_and_a_plot_with_the_same_noise_for_each_width():
    model = Noisy()
    trainer, _ = fit(model, 20)
    callbacks = list(map(type, trainer.callbacks))
    sweep = sweep_ema(trainer, model, "snapshots", VALIDATION, sigma_rels=[0.2, 0.05, 0.1], step=18)
    gains = {width: reconstruct_ema("snapshots", width, 18)["a.gain"].item() for width in (0.2, 0.05, 0.1)}
    assert {row["sigma_rel"]: row["gain"] for row in sweep.table} == pytest.approx(gains, rel=1e-6)
    assert len({row["noise"] for row in sweep.table}) == 1
    assert (sweep.best("gain"), sweep.best("gain", "max")) == (min(gains, key=gains.get), max(gains, key=gains.get))
    assert str(sweep).splitlines()[2].split()[::2] == ["0.05", f"{gains[0.05]:.6g}"]
    [line] = sweep.plot("gain", "sweep.png").axes[0].lines
    assert dict(line.get_xydata().tolist()) == pytest.approx(gains, rel=1e-6)
    assert Path("sweep.png").read_bytes().startswith(b"\x89PNG")
    assert list(map(type, trainer.callbacks)) == callbacks
    with pytest.raises(ConfigurationError, match="Did you mean 'gain'"):
        sweep.best("gian")


class KeepsAnAverage(Noisy):
    """As with torch-ema: it sets its weights aside for validation, and puts them back."""

    def on_validation_start(self):
        self.kept = copy.deepcopy(self.state_dict())
        self.load_state_dict(self.average)

    def on_validation_end(self):
        self.load_state_dict(self.kept)


class Merges(Noisy):
    """As with loralib: in evaluation mode, a trained weight is added to a frozen one."""

    def train(self, mode=True):
        if mode != self.training:
            self.a[1][0].bias.data += (-1 if mode else 1) * self.a.gain.data
        return super().train(mode)

    def validation_step(self, batch, batch_idx):
        self.log("merged", self.a[1][0].bias[0])


def test_a_sweep_lies_outside_what_the_module_does_to_its_weights():
    model = KeepsAnAverage()
    trainer, _ = fit(model, 20)
    model.average, before = Cascade().state_dict(), copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="Every width has given the same metrics"):
        sweep_ema(trainer, model, "snapshots", VALIDATION, sigma_rels=[0.05, 0.1])
    assert_close(model.state_dict(), before, tolerance=0)

    [row] = sweep_ema(ONE.trainer(), Merges(), "snapshots", VALIDATION, sigma_rels=[0.1]).table
    state = reconstruct_ema("snapshots", 0.1)
    assert row["merged"] == pytest.approx((state["a.1.0.bias"][0] + state["a.gain"]).item())


def test_a_sweep_keeps_frozen_weights_that_the_state_dict_leaves_out():
    model = Noisy()
    model.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("a.1.0.bias"))
    [row] = sweep_ema(fit(model, 4)[0], model, "snapshots", VALIDATION, sigma_rels=[0.1]).table
    assert row["gain"] == pytest.approx(reconstruct_ema("snapshots", 0.1)["a.gain"].item())


def test_a_sweep_that_fails_gives_the_weights_back():
    model, ema = Noisy(), EMA(0.5)
    model.configure_callbacks = lambda: ema
    trainer, _ = fit(model, 8)
    before, model.fails = copy.deepcopy(model.state_dict()), True
    with pytest.raises(AssertionError):
        sweep_ema(trainer, model, "snapshots", VALIDATION, sigma_rels=[0.1])
    assert_close(model.state_dict(), before, tolerance=0)
    model.fails = False
    assert trainer.validate(model, VALIDATION, verbose=False)[0]["gain"] != before["a.gain"]  # The EMA is used again.
    with pytest.raises(ConfigurationError, match=r"\[1\]=0.5 is out of range"):
        sweep_ema(trainer, model, "snapshots", VALIDATION, sigma_rels=[0.1, 0.5])
    model = Cascade()
    model.head = nn.Linear(3, 2)
    with pytest.raises(ConfigurationError, match=r"another model: they lack 'head\.bias'"):
        sweep_ema(ONE.trainer(), model, "snapshots", VALIDATION, sigma_rels=[0.1])


# fulmen export


def test_export_takes_a_width(capsys):
    trainer, _ = fit(
        Cascade(seed=3),
        24,
        L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=12, save_top_k=-1),
        modules=NETWORKS,
    )
    main(["export", "snapshots", "wide.safetensors", "--sigma_rel", "0.12"])
    assert_close(load_file("wide.safetensors"), dict(reconstruct_ema("snapshots", 0.12)), tolerance=0)
    assert "16 of a" in capsys.readouterr().out

    main(["export", "snapshots", "mixed.ckpt", "--sigma_rel=a=0.1", "--sigma_rel=b=0.05", "--step=4"])
    expected = reconstruct_ema("snapshots", {"a": 0.1, "b": 0.05}, 4)
    assert_close(dict(L.load_checkpoint("mixed.ckpt")["state_dict"]), dict(expected), tolerance=0)

    Path("snapshots").rename("moved")
    main(["export", "step=12.ckpt", "early.ckpt", "--sigma_rel=0.1", "--snapshots=moved"])
    early = Cascade.load_from_checkpoint("early.ckpt")
    assert early.hparams.seed == 3
    assert_close(dict(early.state_dict()), tracked(plain_loop(Cascade(seed=3), 12), 0.1))

    fit(Cascade(), 8, L.callbacks.ModelCheckpoint(".", "between", every_n_train_steps=5), every_n_steps=4)
    with pytest.warns(UserWarning, match="between two snapshots"):
        main(["export", "between.ckpt", "between.safetensors", "--sigma_rel=0.1"])

    Path("empty").mkdir()
    trainer.save_checkpoint("plain.ckpt", weights_only=True)
    for arguments, message in [
        (["step=12.ckpt", "--sigma_rel=0.1"], "Give their folder as --snapshots"),
        (["plain.ckpt", "--sigma_rel=0.1"], "plain.ckpt was not trained with a PostHocEMA"),
        (["empty", "--sigma_rel=0.1"], "empty holds no snapshots"),
        (["moved", "--sigma_rel=0.4"], "0.4 is out of range"),
        (["moved", "--sigma_rel=wide"], "--sigma_rel wide is not valid"),
        (["moved"], "need a width"),
    ]:
        with pytest.raises(SystemExit) as ending:
            main(["export", arguments[0], "out.ckpt", *arguments[1:]])
        assert message in f"{ending.value}{capsys.readouterr().err}"
    assert not Path("out.ckpt").exists()
