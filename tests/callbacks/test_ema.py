"""EMA against averages computed by hand. What depends on the strategy is in test_ema_matrix.py."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EMA, EMAWeightAveraging, WeightAveraging, averaged_state_dict
from fulmen.strategies.errors import ConfigurationError
from support.matrix import assert_close
from support.models.ema import Counter, Layers, Net, assert_equal, averages, ones, samples, trainer


def copied(module):
    return copy.deepcopy(module.state_dict())


@pytest.mark.parametrize(
    ("options", "batches", "accumulate", "expected", "count"),
    [
        ({}, [1, 1, 1, 1], 2, 1.25, 2),
        ({}, [1, 0, 0, 1], 1, 1.25, 2),
        ({"update_every": 2}, [1] * 5, 1, 2.5, 2),
        ({"start_step": 3}, [1] * 2, 1, 2, 0),
        ({"start_step": 3, "update_every": 2}, [1] * 6, 1, 4, 1),
        ({"warmup": True}, [1, 1], 1, 0.9 * 2 / 11 + 2 * 9 / 11, 2),
        ({"warmup": True, "decay": 0.125}, [1, 1], 1, 0.9 / 8 + 2 * 7 / 8, 2),
        ({"decay": lambda count: count / (count + 1)}, [1] * 4, 1, 2.5, 4),
        ({"decay": 1}, [1], 1, 0, 1),
    ],
)
def test_the_average_by_hand(options, batches, accumulate, expected, count):
    ema = EMA(**{"decay": 0.5, **options})
    trainer(callbacks=[ema], accumulate_grad_batches=accumulate).fit(Counter(), DataLoader(batches))
    assert averages(ema)["weight"].item() == pytest.approx(expected)
    assert ema.counts == {"": count}


def test_an_update_that_the_scaler_skips_is_not_averaged():
    model, ema = Counter(), EMA(0.5)
    trainer(callbacks=[ema], precision="16-mixed").fit(model, DataLoader([1, float("inf"), 1]))
    assert (model.weight.item(), averages(ema)["weight"].item(), ema.counts) == (2, 1.25, {"": 2})


@pytest.mark.parametrize(("evaluate", "seen"), [(True, 1.25), (False, 2)])
def test_what_each_stage_sees(evaluate, seen):
    model, ema = Counter(), EMA(0.5, evaluate=evaluate)
    run = trainer(callbacks=[ema], num_sanity_val_steps=1)
    run.fit(model, ones(2), ones(1))
    for stage in (run.validate, run.test, run.predict):
        stage(model, ones(1))
    with ema.averaged():
        run.validate(model, ones(1))
        assert model.weight == 1.25
    assert model.seen == [0, seen, seen, seen, seen, 1.25]
    assert model.weight == 2


def test_several_averages_nest_and_are_exported_by_name():
    model, fast, slow = Counter(), EMA(0.5, name="fast"), EMA(0.75, name="slow", evaluate=False)
    run = trainer(callbacks=[fast, slow])
    run.fit(model, ones(2))
    with slow.averaged():
        run.validate(model, ones(1))
        with fast.averaged():
            with slow.averaged():
                assert model.weight == 0.6875
            run.save_checkpoint("a.ckpt")
            assert (averages(slow)["weight"], averages(fast)["weight"], model.weight) == (0.6875, 1.25, 1.25)
        assert model.weight == 0.6875
    assert (model.weight, model.seen) == (2, [0.6875])
    loaded = [Counter.load_from_checkpoint("a.ckpt", ema=name).weight for name in (False, "fast", "slow")]
    assert loaded == [2, 1.25, 0.6875]
    with pytest.raises(ConfigurationError, match=r"\['fast', 'slow'\]. Choose one"):
        Counter.load_from_checkpoint("a.ckpt", ema=True)
    with pytest.raises(ConfigurationError, match="Did you mean 'slow'"):
        Counter.load_from_checkpoint("a.ckpt", ema="slov")


def test_an_exception_gives_the_live_weights_back():
    class Failing(Counter):
        def test_step(self, batch, batch_idx):
            raise KeyboardInterrupt

    model, ema = Failing(), EMA(0.5)
    run = trainer(callbacks=[ema])
    run.fit(model, ones(2))
    with pytest.raises(ZeroDivisionError), ema.averaged():
        _ = 1 / 0
    assert model.weight == 2
    with pytest.raises(KeyboardInterrupt):
        run.test(model, ones(1))
    assert (model.weight, averages(ema)["weight"]) == (2, 1.25)


def test_a_save_while_swapped_resumes_with_the_sanity_check_on():
    class Saving(Counter):
        def on_validation_epoch_end(self):
            if self.global_step == 2:
                self.trainer.save_checkpoint("swapped.ckpt")
                self.seen.append(self.weight.item())

    def fit(model, **options):
        ema = EMA(0.9, warmup=True)
        trainer(callbacks=[ema], max_epochs=2, num_sanity_val_steps=1).fit(model, ones(2), ones(1), **options)
        return model.weight, ema.state_dict()["parameters"], ema.counts

    model = Saving()
    straight = fit(model)
    assert model.seen[1] == model.seen[2] != 2
    assert L.load_checkpoint("swapped.ckpt")["state_dict"]["weight"] == 2
    assert_equal(fit(Counter(), ckpt_path="swapped.ckpt"), straight)


def test_an_average_never_serves_other_weights():
    first, second, ema = Counter(), Counter(), EMA(0.5)
    run = trainer(callbacks=[ema])
    run.fit(first, ones(2))
    run.save_checkpoint("whole.ckpt")
    run.save_checkpoint("bare.ckpt", weights_only=True)
    with pytest.warns(UserWarning, match="another module"):
        run.test(second, ones(1))
    with ema.averaged():
        assert (first.weight, second.weight) == (1.25, 0)
    run.test(second, ones(1), ckpt_path="whole.ckpt")
    with pytest.warns(UserWarning, match="holds no average"):
        run.test(second, ones(1), ckpt_path="bare.ckpt")
    assert second.seen == [0, 1.25, 2]
    with pytest.raises(ConfigurationError, match="holds no average"):
        Counter.load_from_checkpoint("bare.ckpt", ema=True)

    third = Counter()
    for expected in (1.25, 3.0625):  # a new module starts anew, and the same one goes on
        trainer(callbacks=[ema]).fit(third, ones(2))
        assert averages(ema)["weight"] == expected


def test_a_hyperparameter_called_ema_stays_one():
    class Own(Counter):
        def __init__(self, ema=0.1):
            super().__init__()
            self.save_hyperparameters()

    for callbacks, given, expected in (([], True, (True, 2)), ([EMA(0.5)], True, (0.1, 1.25)), ([EMA()], 3, (3, 2))):
        run = trainer(callbacks=callbacks)
        run.fit(Own(), ones(2))
        run.save_checkpoint("a.ckpt")
        loaded = Own.load_from_checkpoint("a.ckpt", ema=given)
        assert (loaded.hparams.ema, loaded.weight) == expected


@pytest.mark.parametrize("average_buffers", [False, True])
def test_buffers_are_copied_or_averaged(average_buffers):
    class Recording(Net):
        def on_train_batch_end(self, *_):
            self.seen.append(self.norm.running_mean.clone())

    model, ema, expected = Recording(), EMA(0.9, average_buffers=average_buffers), torch.zeros(3)
    trainer(callbacks=[ema]).fit(model, samples(100))
    for mean in model.seen:
        expected = 0.9 * expected + 0.1 * mean if average_buffers else mean
    live = copied(model)
    for _ in range(2):
        with ema.averaged():
            assert_close(model.norm.running_mean, expected)
            assert (model.norm.running_mean - 5).abs().max() < 0.3
            assert_equal(model.norm.num_batches_tracked, torch.tensor(100))
            model.train()(torch.randn(4, 3))  # changes neither the average's statistics nor the live ones
    assert_equal(model.state_dict(), live)


def test_frozen_parameters_cost_nothing_until_they_are_unfrozen():
    class Thawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(set(averages(ema)))
            self.first.requires_grad_(batch_idx == 1)

    model, ema = Thawing().requires_grad_(False), EMA(0.5)
    model.second.bias.requires_grad_(True)
    start = copied(model)
    trainer(callbacks=[ema]).fit(model, samples(3))
    assert model.seen == [{"second.bias"}] * 2 + [{"second.bias", "first.weight", "first.bias"}]
    assert_close(averages(ema)["first.weight"], 0.25 * start["first.weight"] + 0.75 * model.first.weight.detach())


def test_layers_that_are_lazy_compiled_or_added_later():
    class Growing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.second = nn.Linear(3, 3)
                self.trainer.optimizers[0].add_param_group({"params": self.second.parameters()})

    model, ema = Growing(), EMA(0.0)
    model.second.requires_grad_(False)
    model.first, model.norm = nn.LazyLinear(3), torch.compile(model.norm, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        trainer(callbacks=[ema]).fit(model, samples(2))
    assert_equal(
        averages(ema), {name.replace("_orig_mod.", ""): parameter for name, parameter in model.named_parameters()}
    )


def test_the_average_can_teach_inside_a_step_under_autocast():
    class Student(Net):
        def training_step(self, batch, batch_idx):
            prediction = self(batch)
            with ema.averaged(), torch.no_grad():
                self.seen.append(self.first(batch))
            return (prediction - batch).square().mean()

    model, plain, ema, options = Student(), Net(), EMA(1.0), {"precision": "bf16-mixed"}
    trainer(callbacks=[ema], **options).fit(model, samples(3))
    with torch.autocast("cpu"):
        assert_equal(model.seen, [plain.first(batch) for batch in samples(3)])
    trainer(**options).fit(plain, samples(3))
    assert_equal(model.state_dict(), plain.state_dict())


def test_the_format_of_the_state():
    """Checkpoints hold this, so it must go on loading."""
    state = {
        "name": "ema",
        "parameters": {"first.weight": torch.full((3, 3), 2.0), "first.bias": torch.full((3,), 3.0)},
        "buffers": {
            "norm.running_mean": torch.full((3,), 4.0),
            "norm.running_var": torch.full((3,), 5.0),
            "norm.num_batches_tracked": torch.tensor(6),
        },
        "aliases": {"second.weight": "first.weight"},
        "steps": {"norm": 0, "first": 8},
        "counts": {"norm": 0, "first": 7},
    }
    model, ema = Net(), EMA(modules=["norm", "first"])
    model.second.weight = model.first.weight
    expected = copied(model) | state["parameters"] | state["buffers"] | {"second.weight": torch.full((3, 3), 2.0)}
    torch.save({"state_dict": model.state_dict(), "callbacks": {"EMA[ema]": state}}, "old.ckpt")
    assert_equal(dict(averaged_state_dict(L.load_checkpoint("old.ckpt"))), dict(expected))

    run = trainer(callbacks=[ema])
    run.validate(model, samples(1), ckpt_path="old.ckpt")
    with ema.averaged():
        assert_equal(model.state_dict(), expected)
        twin = pickle.loads(pickle.dumps(ema))
    run.save_checkpoint("new.ckpt")
    for saved in (torch.load("new.ckpt", weights_only=True)["callbacks"]["EMA[ema]"], twin.state_dict()):
        assert list(saved) == list(state)
        for key, value in state.items():
            if key in ("parameters", "buffers"):
                assert_equal(saved[key], value)
            else:
                assert saved[key] == value
    with pytest.raises(ConfigurationError, match="does not fit"):
        trainer(callbacks=[EMA(modules=["norm"])]).validate(model, samples(1), ckpt_path="old.ckpt")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [EMA(1.5)], "from 0 to 1"),
        (lambda: [EMA(lambda count: 2)], r"decay\(0\)=2"),
        (lambda: [EMA(warmup=100)], "True or False"),
        (lambda: [EMA(update_every=0)], "1 or more"),
        (lambda: [EMA(start_step=-1)], "0 or more"),
        (lambda: [EMA(device="host")], "Give 'cpu'"),
        (lambda: [EMA(name=None)], "Give a word"),
        (lambda: [EMA(decai=0.9)], "Did you mean 'decay'"),
        (lambda: [EMA(modules=[])], "list of names"),
        (lambda: [EMA(modules="frist")], "Did you mean 'first'"),
        (lambda: [EMA(modules=[nn.Linear(1, 1)])], "no part of Net"),
        (lambda: [EMA(modules=["first", "first"])], "overlap"),
        (lambda: [EMA(), EMA(0.9)], "its own `name`"),
        (lambda: [EMA(), EMA(modules=["first"], name="other")], "evaluate=False"),
        (lambda: [EMA().averaged()], "no module yet"),
        (lambda: [WeightAveraging(avg_fun=min)], "Did you mean 'avg_fn'"),
        (lambda: [WeightAveraging(avg_fn=min, multi_avg_fn=max)], "one function"),
        (lambda: [EMAWeightAveraging(update_every_n_step=2)], "Did you mean 'update_every_n_steps'"),
    ],
)
def test_a_mistake_fails_before_the_first_step(make, message):
    model = Net()
    with pytest.raises(ConfigurationError, match=message):
        trainer(callbacks=make()).fit(model, samples(1))
    assert model.norm.num_batches_tracked == 0


def test_the_average_is_never_trained_and_never_idle_in_silence():
    class Manual(Counter):
        automatic_optimization, is_bare = False, True

        def training_step(self, batch, batch_idx):
            self.manual_backward(-self.weight)
            if self.is_bare:
                return self.optimizers(use_pl_optimizer=False).step()
            with ema.averaged():
                self.optimizers().step()

    model, ema = Manual(), EMA()
    with pytest.warns(UserWarning, match="saw no optimizer step"):
        trainer(callbacks=[ema]).fit(model, ones(1))
    with ema.averaged(), pytest.raises(ConfigurationError, match="would train the average"):
        trainer(callbacks=[ema]).fit(model, ones(1))
    model.is_bare = False
    with pytest.raises(ConfigurationError, match="would train the average"):
        trainer(callbacks=[ema]).fit(model, ones(1))
    assert (model.weight, averages(ema)["weight"]) == (1, 0)


def test_the_exported_weights_load_into_a_plain_module():
    model, ema, file = Net(), EMA(0.5, modules=["first"]), io.BytesIO()
    run = trainer(callbacks=[ema, EMA(0.9, modules=model.second, name="second")])
    run.fit(model, samples(2), samples(1))
    run.save_checkpoint("a.ckpt")
    torch.save(averaged_state_dict(L.load_checkpoint("a.ckpt")), file)
    plain = type("Plain", (Layers, nn.Module), {})().eval()
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_equal([plain(batch) for batch in samples(1)], model.seen)
    assert not torch.equal(plain.second.weight, model.second.weight)


def test_an_earlier_average_does_not_outlive_weights_that_are_restored_alone():
    first, module, ema = trainer(), Counter(), EMA(0.5)
    first.fit(Counter(), ones(2))
    first.save_checkpoint("base.ckpt")
    for _ in range(2):
        trainer(callbacks=[ema]).fit(module, ones(1), ckpt_path="base.ckpt", restore="weights")
        assert (averages(ema)["weight"].item(), ema.counts) == (2.5, {"": 1})
