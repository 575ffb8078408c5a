"""Masks, the top k, its loss, and batches of single tokens, against plain forward passes and worked values."""

import math
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import SaveActivations, SaveLogits, collate_records, load_activations, top_k_distillation_loss
from fulmen.callbacks.rows.checksums import DamagedCaptureError
from fulmen.strategies.errors import ConfigurationError
from support.flips import assert_no_flip_is_silent, flip_counts
from support.gpus import needs_cuda
from support.matrix import assert_close
from support.models.capture import TEXTS, Tagger, corpus, logits_of, pad, teach, trainer
from support.paths import FIXTURES

# What is stored


@pytest.mark.parametrize("vocabulary", [20, 40_000, 65_536, 65_537])
def test_the_top_k_of_real_tokens_is_stored_with_narrow_indices(vocabulary):
    texts = TEXTS[:3]

    def lift(logits):  # so that the last class, whose index is the widest, is among the top
        return logits + 9 * (torch.arange(vocabulary) == vocabulary - 1)

    rows = teach(texts, vocabulary=vocabulary, top_k=3, mask=1, dtype=torch.float16, transform=lift)
    assert rows["logits/indices"][0].dtype == (torch.uint16 if vocabulary <= 2**16 else torch.int32)
    for (_, record), logits in zip(rows.paired_with(texts), map(lift, logits_of(texts, vocabulary)), strict=True):
        top = logits.topk(3)
        torch.testing.assert_close([record["values"], record["indices"]], [top.values.half(), top.indices])
        assert_close(record["logsumexp"], logits.logsumexp(1))
        assert_close(record["tail"], (1 - logits.double().softmax(1).topk(3).values.sum(1)).log(), 2e-3)


@pytest.mark.parametrize(("k", "batch_size"), [(8, 1), (4, 8)])
def test_the_store_is_near_the_least_size(k, batch_size):
    texts = corpus(120, longest=40)
    teach(texts, batch_size=batch_size, top_k=k, mask=1, dtype=torch.float16)
    size = sum(path.stat().st_size for path in Path("out").rglob("*.*"))
    assert size <= 1.3 * (k * 4 + 4) * sum(map(len, texts))


def test_small_batches_without_a_mask_are_near_the_least_size_too():
    texts = list(torch.randint(20, (120, 16), generator=torch.Generator().manual_seed(0)))
    rows = teach(texts, batch_size=1, top_k=8, dtype=torch.float16)
    assert sum(path.stat().st_size for path in rows.folder.iterdir()) <= 1.3 * (8 * 4 + 4) * 120 * 16
    values = [record["values"] for _, record in rows.paired_with(texts)]
    assert_close(values, [logits.topk(8).values.half() for logits in logits_of(texts)], 2e-3)


def with_labels(texts):
    """The first token is a prompt, and so is each 5. The labels have zeros too."""
    tokens, mask = pad(texts, "left")
    labels = torch.where((mask.cumsum(1) > 1) & (tokens != 5), tokens % 2, -100)
    return {"input_ids": tokens, "labels": labels}


def test_labels_are_a_mask_and_a_row_may_have_no_token():
    texts = [*TEXTS, torch.tensor([3]), torch.tensor([4, 5]), torch.tensor([5]), torch.tensor([7])]
    options = {"mask": "labels", "labels": "labels", "chunk_bytes": 1}
    rows = teach(texts, with_labels, lambda self, batch: self(batch["input_ids"]), **options)
    pairs = rows.paired_with(texts)
    for i, (text, logits) in enumerate(zip(texts, logits_of(texts), strict=True)):
        real = [position for position in range(1, len(text)) if text[position] != 5]
        assert_close([rows["logits"][i], rows["labels"][i]], [logits[real], text[real] % 2])
        assert pairs[i][1]["positions"].tolist() == real
    assert [len(row) for row in rows["logits"][-4:]] == [0] * 4

    pairs = teach(texts, with_labels, lambda self, batch: self(batch["input_ids"]), mask="labels", top_k=2)
    _, records = collate_records([pairs.paired_with(texts)[-1]])
    student = torch.randn(1, 1, 20, requires_grad=True)
    top_k_distillation_loss(student, records).backward()
    assert not student.grad.any()


RAGGED = {
    "a list": (list, lambda self, batch: [self(text) for text in batch], {}),
    "lengths": (lambda texts: (pad(texts)[0], [len(text) for text in texts]), None, {"mask": 1}),
    "unpadded": (pad, lambda self, batch: self(batch[0][batch[1].bool()]), {"mask": 1}),
    "packed": (lambda texts: (torch.cat(texts)[None], torch.tensor(list(map(len, texts)))), None, {"mask": 1}),
    "returned": (pad, lambda self, batch: {"logits": self(batch[0]), "real": batch[0] > 0}, {"mask": "real"}),
    "time-major": (pad, lambda self, batch: self(batch[0].T), {"mask": 1, "batch_dim": 1}),
}


@pytest.mark.parametrize("kind", RAGGED)
def test_rows_of_different_lengths(kind):
    collate_fn, step, options = RAGGED[kind]
    rows = teach(TEXTS, collate_fn, step, **options)
    assert_close(rows["logits"][:], logits_of(TEXTS))
    assert_close([record["logits"] for _, record in rows.paired_with(TEXTS)], logits_of(TEXTS))


@pytest.mark.parametrize("mask", [1, "real"])
def test_activations_take_a_mask_and_keep_what_has_no_token_axis(mask):
    def step(self, batch):
        self(batch[0])
        return {"real": batch[1]}

    def with_first(x):
        return {"all": x, "first": x[:, 0, :2]}

    model = Tagger(step=step)
    callback = SaveActivations("out", "blocks.0.linear", transform=with_first, mask=mask)
    trainer(callbacks=[callback]).validate(model, DataLoader(TEXTS, 4, collate_fn=pad))
    rows, expected = load_activations("out"), [model.blocks[0].linear(model.embedding(text)) for text in TEXTS]
    assert_close(rows["blocks.0.linear/all"][:], expected)
    assert_close(rows["blocks.0.linear/first"][:], torch.stack([row[0, :2] for row in expected]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 0}, ConfigurationError, "top_k=0"),
        ({"top_k": 21}, ConfigurationError, "only 20 classes"),
        ({"mask": "real"}, ConfigurationError, "mask='real' is neither"),
        ({"mask": lambda batch: batch[1][:, 1:]}, ConfigurationError, "does not fit the mask"),
        ({"mask": lambda batch: batch[1].log()}, ConfigurationError, "negative values"),
        ({"mask": lambda batch: batch[1][None]}, ConfigurationError, "each sample and token"),
        ({"mask": 1, "transform": lambda x: x.mean(1)}, ConfigurationError, "Leave out `mask`"),
        ({"fingerprint": "id"}, ConfigurationError, "fingerprint='id'"),
        ({"resume": True, "stages": "train"}, ConfigurationError, "ckpt_path"),
        ({"top_k": 2, "dtype": "float16", "transform": lambda x: x + 1e5}, OSError, "range of torch.float16"),
    ],
)
def test_what_cannot_be_stored_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        teach(**options)


def write_fixture(setup):
    model = Tagger(step=lambda self, batch: batch[0][..., None] * torch.tensor([0.25, -1.0, 0.5]))
    callback = SaveLogits("capture-v2", top_k=2, mask=1, dtype=torch.float16)
    data = DataLoader([torch.arange(1, n + 2) + n for n in range(5)], 2, collate_fn=lambda texts: pad(texts, "left"))
    setup.trainer(callbacks=[callback]).predict(model, data)


def assert_is_fixture(dirpath="out"):
    texts = [torch.arange(1, n + 2) + n for n in range(5)]
    rows = load_activations(dirpath)
    assert rows.complete
    for text, record in rows.paired_with(texts):
        assert_close(record["values"], text[:, None] * torch.tensor([0.5, 0.25]), 0)
        assert (record["indices"].tolist(), record["positions"].tolist()) == ([[2, 0]] * len(text), [*range(len(text))])
        assert_close(record["logsumexp"], (text[:, None] * torch.tensor([0.25, -1.0, 0.5])).logsumexp(1))
        assert_close(record["tail"], -text - record["logsumexp"], 1e-3)


@flip_counts
def test_format_version_2_stays_readable_and_no_flipped_bit_gives_a_wrong_record(count):
    """The folder is what `Setup("ddp", 2).run(write_fixture)` wrote. Never write it again."""
    shutil.copytree(FIXTURES / "capture-v2", "out")
    assert_is_fixture("out")
    assert_no_flip_is_silent(os.path.abspath("out"), count, [assert_is_fixture], DamagedCaptureError)


def test_a_truncated_chunk_and_an_empty_folder_are_named():
    Path("empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty holds no capture"):
        load_activations("empty")
    rows = teach(top_k=2, mask=1)
    pairs, chunk = rows.paired_with(TEXTS), next(rows.folder.glob("*.safetensors"))
    assert len(pairs[0][1]["values"]) == len(TEXTS[0])
    os.truncate(chunk, chunk.stat().st_size // 3)
    reads = [lambda: pairs[12], lambda: rows.paired_with(TEXTS), lambda: rows["logits/values"][0]]
    for read in [*reads, lambda: list(rows.token_batches("logits/values", 4))]:
        with pytest.raises(DamagedCaptureError, match=f"{chunk} is damaged"):
            read()


@needs_cuda
def test_a_capture_on_cuda_pairs_with_samples_on_the_host():
    callback = SaveLogits("out", top_k=3, mask=1)
    capturing = L.Trainer(accelerator="cuda", devices=1, logger=False, callbacks=[callback])
    capturing.predict(Tagger(), DataLoader(TEXTS, 4, collate_fn=pad))
    values = [record["values"] for _, record in load_activations("out").paired_with(TEXTS)]
    assert_close(values, [logits.topk(3).values for logits in logits_of(TEXTS)], 1e-3)


# The loss


def lesson(**options):
    """A batch's mask, the teacher's logits, and the records."""
    (tokens, mask), records = collate_records(list(teach(mask=1, **options).paired_with(TEXTS)), pad)
    return mask.bool(), options.get("transform", torch.clone)(Tagger()(tokens).detach()), records


@pytest.mark.parametrize("temperature", [0.5, 1, 4])
def test_with_the_whole_vocabulary_the_loss_is_that_of_online_distillation(temperature):
    mask, teacher, records = lesson(top_k=20)
    student = torch.randn_like(teacher).requires_grad_()
    log_q, p = (student[mask] / temperature).log_softmax(1), (teacher[mask] / temperature).softmax(1)
    online = F.kl_div(log_q, p, reduction="batchmean") * temperature**2
    loss = top_k_distillation_loss(student, records, temperature)
    assert_close([loss, torch.autograd.grad(loss, student)], [online, torch.autograd.grad(online, student)])


@pytest.mark.parametrize("temperature", [1, 3])
@pytest.mark.parametrize("sharpness", [1, 12])
def test_the_loss_spreads_the_mass_outside_the_top_k_evenly(temperature, sharpness):
    mask, teacher, records = lesson(top_k=4, transform=lambda logits: logits * sharpness)
    student = torch.randn_like(teacher).mul(sharpness).requires_grad_()
    is_top = torch.zeros_like(teacher, dtype=torch.bool).scatter(2, teacher.topk(4).indices, True)[mask]

    def evened(logits):
        p = logits[mask].double().softmax(1)
        return (torch.where(is_top, p, (p * ~is_top).sum(1, keepdim=True) / 16).log() / temperature).log_softmax(1)

    expected = F.kl_div(evened(student), evened(teacher), reduction="batchmean", log_target=True) * temperature**2
    loss = top_k_distillation_loss(student, records, temperature)
    assert_close([loss, torch.autograd.grad(loss, student)], [expected, torch.autograd.grad(expected, student)], 3e-4)
    assert abs(top_k_distillation_loss(teacher, records, temperature)) < 1e-4


@pytest.mark.parametrize("k", [4, 20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_gradient_is_autograds_in_16_bits_under_autocast_and_with_a_loss_scale(dtype, k):
    mask, teacher, records = lesson(top_k=k)
    student = torch.randn_like(teacher.transpose(0, 1).contiguous()).to(dtype).requires_grad_()
    is_top = torch.zeros_like(teacher, dtype=torch.bool).scatter(2, teacher.topk(k).indices, True)[mask]

    def evened(logits):
        p = logits[mask].double().softmax(1)
        return (torch.where(is_top, p, (p * ~is_top).sum(1, keepdim=True) / 16 + 1e-300).log() / 2).log_softmax(1)

    expected = 4 * F.kl_div(evened(student.transpose(0, 1)), evened(teacher), reduction="batchmean", log_target=True)
    with torch.autocast("cpu", dtype):
        loss = top_k_distillation_loss(student.transpose(0, 1), records, 2)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected.item(), rel=1e-3)
    gradients = [torch.autograd.grad(1024 * value, student)[0] for value in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=2 * torch.finfo(dtype).eps, atol=0.01)


def test_a_worked_value_from_records_without_a_tail():
    records = {
        "values": torch.tensor([[3.0]]).log(),
        "indices": torch.tensor([[1]]),
        "logsumexp": torch.tensor([4.0]).log(),
    }
    loss = top_k_distillation_loss(torch.zeros(1, 4), records)
    assert loss.item() == pytest.approx(0.75 * math.log(0.75 / 0.25) + 0.25 * math.log(0.25 / 0.75))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_gradients_stay_finite_where_a_model_is_certain_or_rules_classes_out(dtype):
    ruled_out = torch.arange(20) > 2
    _, teacher, records = lesson(top_k=4, dtype="float16", transform=lambda x: x.masked_fill(ruled_out, -math.inf))
    for student in (teacher, torch.randn_like(teacher) * 1e4):
        student = student.to(dtype).requires_grad_()
        loss = top_k_distillation_loss(student, records, 2)
        assert loss.isfinite() and torch.autograd.grad(loss, student)[0].isfinite().all()


def test_the_loss_refuses_what_does_not_fit():
    _, teacher, records = lesson(top_k=4)
    for arguments, message in [
        ((teacher, records, 0), "temperature=0"),
        ((teacher[:, :-1], records), "same positions"),
        ((teacher.transpose(0, 1), records), "batch axis first"),
        ((teacher[..., :8], records), "fewer than the teacher"),
        ((teacher, {"logits": teacher}), r"top_k=k"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            top_k_distillation_loss(*arguments)


# Batches of tokens


def numbered_tokens(mask, order=range(60)):
    """Each token's two values are its number. The labels are the sample's number."""
    lengths = [3 + i % 5 if mask else 4 for i in range(60)]
    texts = torch.arange(1, sum(lengths) + 1).split(lengths)
    data = DataLoader(range(60), 4, sampler=order, collate_fn=lambda ids: (*pad([texts[i] for i in ids]), ids))
    rows = teach(data, step=lambda self, batch: batch[0][..., None].repeat(1, 1, 2).float(), mask=mask, labels=2)
    return rows, torch.arange(60).repeat_interleave(torch.tensor(lengths))


@pytest.mark.parametrize("mask", [1, None])
@pytest.mark.parametrize("buffer_bytes", [1, 1000, 2**26])
def test_each_token_comes_once_with_its_label_in_shuffled_batches(mask, buffer_bytes):
    rows, owners = numbered_tokens(mask, [5, *range(60), 7, 8])
    data = pickle.loads(pickle.dumps(rows.token_batches(["logits", "labels"], 32, buffer_bytes=buffer_bytes)))
    batches = list(data)
    assert [len(batch["logits"]) for batch in batches] == [len(part) for part in owners.split(32)]
    numbers = torch.cat([batch["logits"][:, 1] for batch in batches]).long() - 1
    assert sorted(numbers.tolist()) == list(range(len(owners)))
    assert torch.equal(torch.cat([batch["labels"] for batch in batches]), owners[numbers])
    assert numbers[:32].max() - numbers[:32].min() > len(owners) / 2
    assert not torch.equal(next(iter(data))["logits"], batches[0]["logits"])


def test_a_seed_fixes_the_order_and_workers_share_the_tokens():
    rows, owners = numbered_tokens(1)
    data = rows.token_batches("logits", 32, buffer_bytes=1000, seed=3)
    assert torch.equal(torch.cat(list(data)), torch.cat(list(data)))
    shared = torch.cat(list(DataLoader(data, None, num_workers=2, multiprocessing_context="fork")))
    assert sorted(shared[:, 0].tolist()) == list(range(1, len(owners) + 1))
