"""A row is paired with the sample from which it was computed, or the pairing is refused."""

import itertools
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from fulmen.callbacks import SaveLogits, collate_records, load_activations, top_k_distillation_loss
from fulmen.strategies.errors import ConfigurationError
from support.matrix import Setup, assert_close
from support.models.capture import DATA, TEXTS, Net, Tagger, X, Y, corpus, loader, logits_of, pad, plain, teach, trainer
from support.paths import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:.*was cut off")  # after a refused capture
left = partial(pad, side="left", value=7)


def by_length(texts):
    return pad(sorted(texts, key=len, reverse=True))


def assert_right(pairs, texts=TEXTS):
    assert_close([record["logits"] for _, record in pairs], logits_of(texts))


def assert_in_place(tokens, mask, records):
    assert torch.equal(records["mask"], mask.bool())
    assert_close(records["values"][mask.bool()], Tagger()(tokens).topk(3).values[mask.bool()])


def from_dicts(samples):
    tokens, mask = left([torch.tensor(sample["input_ids"]) for sample in samples])
    return {"attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100), "input_ids": tokens}


FORMS = {
    "dicts": (lambda text: {"input_ids": text.tolist(), "labels": text.tolist()}, from_dicts, "attention_mask"),
    "arrays": (
        lambda text: text.numpy().astype(np.uint16),
        lambda rows: pad([torch.tensor(r).long() for r in rows]),
        1,
    ),
    "lists": (torch.Tensor.tolist, lambda rows: left(list(map(torch.tensor, rows))), 1),
    "label first": (lambda text: (1, text), lambda rows: pad([row[1] for row in rows]), 1),
    "no mask": (torch.clone, left, None),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_padded_row_matches_its_sample_and_no_other(form):
    as_sample, collate_fn, mask = FORMS[form]
    samples = list(map(as_sample, TEXTS))
    rows = teach(samples, collate_fn, lambda self, b: self(b["input_ids" if form == "dicts" else 0]), mask=mask)
    assert_right(rows.paired_with(samples))
    text = TEXTS[6]
    for other in (text.flip(0), text + 1, text[1:-1], torch.cat([text[:1] + 1, text]), TEXTS[7]):
        with pytest.raises(ConfigurationError, match="at index 6: "):
            rows.paired_with([*samples[:6], as_sample(other), *samples[7:]])


def test_a_tokenizers_output_on_either_side():
    transformers = pytest.importorskip("transformers")
    samples = [transformers.BatchEncoding({"input_ids": text.tolist()}) for text in TEXTS]

    def collate_fn(samples):
        return transformers.BatchEncoding(from_dicts(samples))

    rows = teach(samples, collate_fn, lambda self, batch: self(batch["input_ids"]), mask="labels", top_k=3)
    batch, records = collate_records(list(rows.paired_with(samples)), collate_fn)
    assert_in_place(batch["input_ids"], batch["attention_mask"], records)
    batch, records = collate_records(list(rows.paired_with(samples)))
    assert_in_place(batch["input_ids"], batch["input_ids"] > 0, records)


@pytest.mark.parametrize("mask", [1, None])
def test_other_reordered_shorter_and_otherwise_tokenised_data_is_refused(mask):
    rows, end = teach(batch_size=1, mask=mask), torch.tensor([2])
    for data, index in [
        (corpus(seed=1), 0),
        ([*TEXTS[:3], TEXTS[4], TEXTS[3], *TEXTS[5:]], 3),
        (Subset(TEXTS, [0, 1, 5]), 2),
        (TEXTS[:9], 9),
        ([*TEXTS, TEXTS[0]], 13),
        ([torch.cat([text, end]) for text in TEXTS], 0),
        ([text[1:] for text in TEXTS], 0),
        ([text[:-1] for text in TEXTS], 0),
    ]:
        with pytest.raises(ConfigurationError, match=f"differs from the capture in .*out.* at index {index}: "):
            rows.paired_with(data)


def test_a_subset_and_a_second_corpus_in_the_same_folder():
    subset = Subset(TEXTS, [9, 2, 4])
    assert_right(teach(subset, mask=1).paired_with(subset), subset)
    with pytest.raises(ConfigurationError, match="index 0"):
        load_activations("out").paired_with(TEXTS)
    assert_right(Subset(teach(mask=1).paired_with(TEXTS), subset.indices), subset)
    with pytest.raises(ConfigurationError, match=r"pass-00001 at index 0.*Subset of the pairs"):
        load_activations("out").paired_with(subset)


def test_a_sample_is_verified_whenever_it_is_read():
    trainer(callbacks=[SaveLogits("out", labels=1)]).validate(Net(), loader(shuffle=True))
    images = X.double()
    pairs = load_activations("out").paired_with(TensorDataset(images, Y), check_first=2)
    (x, y), records = collate_records([pairs[3], pairs[-1]])
    assert_close([x, y, records], [X[[3, 6]], Y[[3, 6]], {"logits": plain()["logits"][[3, 6]], "labels": Y[[3, 6]]}])
    images[5, 2] += 1e-4  # as random augmentation would
    with pytest.raises(ConfigurationError, match=r"index 5.*random augmentation"):
        pairs[5]


def test_an_id_as_the_fingerprint_allows_augmentation():
    trainer(callbacks=[SaveLogits("out", fingerprint=1)]).validate(Net(), DataLoader(TensorDataset(X, torch.arange(7))))
    assert len(load_activations("out").paired_with(TensorDataset(-X, torch.arange(7)))) == 7
    with pytest.raises(ConfigurationError, match="index 3"):
        load_activations("out").paired_with(DATA)


def test_a_collate_function_that_sorts_is_refused_or_names_its_indices():
    with pytest.raises(ConfigurationError, match=r"changes the order.*`indices`"):
        teach(collate_fn=by_length, mask=1)

    def with_indices(samples):
        texts, indices = zip(*sorted(samples, key=lambda sample: len(sample[0])), strict=True)
        return *pad(texts), torch.tensor(indices)

    numbered = [(text, index) for index, text in enumerate(TEXTS)]
    assert_right(teach(numbered, with_indices, mask=1, indices=2).paired_with(TEXTS))

    texts = [*sorted(TEXTS[:6], key=len, reverse=True), TEXTS[6][:2], TEXTS[7]]  # The capture looks at batches 0 to 2.
    with pytest.raises(ConfigurationError, match="index 6"):
        teach(texts, by_length, batch_size=2, mask=1).paired_with(texts)


def test_a_capture_of_whole_rows_reads_no_sample_or_weight_twice_and_leaves_doubts_to_pairing():
    read = []

    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return TEXTS[index]

    model = Tagger()
    model.register_state_dict_pre_hook(lambda *_: pytest.fail("The weights were read."))
    data = DataLoader(Watched(TEXTS), 4, collate_fn=by_length)
    trainer(callbacks=[SaveLogits("out", labels=0)]).predict(model, data, return_predictions=False)
    rows = load_activations("out")
    assert read == list(range(13))
    assert_close(list(rows["logits"][:]), logits_of(rows["labels"][:]))
    with pytest.raises(ConfigurationError, match="sorted the samples"):
        rows.paired_with(TEXTS)


def test_fingerprints_ask_nothing_of_the_indices_the_batch_or_the_output():
    def step(self, batch):
        batch["added"] = batch["x"][:, 0]
        return {"logits": [batch["x"].float(), torch.ones(5, 1)], "id": batch["added"]}

    def collate_fn(numbers):
        return {"x": torch.tensor(numbers)[:, None], "id": ["a", "b"], "unreadable": Setup}

    counter = itertools.count()
    for indices in ("id", lambda batch: batch["added"], lambda batch: [next(counter), next(counter)]):
        rows = teach(range(4), collate_fn, step, 2, indices=indices, batch_dim={"logits/1": None})
        assert rows.indices.tolist() == rows["logits/0"][:].flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("is_input_time_major", [False, True])
def test_a_time_major_output_with_as_many_tokens_as_samples(is_input_time_major):
    texts = list(torch.randint(20, (8, 4), generator=torch.Generator().manual_seed(0)))
    collate_fn = partial(torch.stack, dim=int(is_input_time_major))

    def step(self, tokens):
        return self(tokens if is_input_time_major else tokens.T)

    with pytest.warns(UserWarning, match="batch_dim=1"):
        selected = teach(texts, collate_fn, step, top_k=2)
    for rows in (selected, teach(texts, collate_fn, step)):
        with pytest.raises(ConfigurationError, match="batch_dim=1"):
            rows.paired_with(texts)
    assert_right(teach(texts, collate_fn, step, batch_dim=1).paired_with(texts), texts)
    with pytest.raises(ConfigurationError, match="mask's batch axis"):
        teach(texts, collate_fn, step, batch_dim=1, mask=lambda tokens: tokens > 5)
    rows = teach(texts, collate_fn, step, batch_dim={"mask": int(is_input_time_major), "*": 1}, mask=lambda t: t > 5)
    assert_close(rows["logits"][:], [logits[text > 5] for text, logits in zip(texts, logits_of(texts), strict=True)])


def test_a_collate_function_that_tokenises_is_given_to_paired_with():
    sentences = ["".join(chr(96 + token) for token in text) for text in TEXTS]

    def tokenise(sentences, first=96):
        return left([torch.tensor([ord(letter) - first for letter in sentence]) for sentence in sentences])

    rows = teach(sentences, tokenise, mask=1, top_k=3)
    for collate_fn in (None, partial(tokenise, first=95)):
        with pytest.raises(ConfigurationError, match=r"index 0.*`collate_fn`"):
            rows.paired_with(sentences, collate_fn)
    batch, records = collate_records(list(rows.paired_with(sentences, tokenise)), tokenise)
    assert_in_place(*batch, records)


def test_text_that_the_step_tokenises():
    sentences = ["ab", "cé", "abc"]
    rows = teach(sentences, None, lambda self, batch: torch.tensor([[float(len(text))] for text in batch]))
    assert [record["logits"].item() for _, record in rows.paired_with(sentences)] == [2, 2, 3]
    with pytest.raises(ConfigurationError, match="index 1"):
        rows.paired_with(["ab", "ce", "abc"])


def test_a_label_is_not_taken_for_the_fingerprint_of_an_input_that_cannot_be_read():
    rows = teach(DATA, lambda samples: (object(), torch.stack([y for _, y in samples])), lambda self, b: b[1].float())
    with pytest.raises(ConfigurationError, match="without a fingerprint"):
        rows.paired_with(DATA)


def test_format_1_pairs_only_when_asked_to_trust():
    shutil.copytree(FIXTURES / "capture-v1", "out")
    with pytest.raises(ConfigurationError, match="verify=False"):
        load_activations("out").paired_with(range(5))
    batch, records = collate_records(list(load_activations("out").paired_with(range(5), verify=False)))
    assert_close(records["logits"][:, 0], batch)


@pytest.mark.parametrize("teachers", [pad, left])
@pytest.mark.parametrize("students", [pad, left, by_length])
def test_records_lie_where_the_students_tokens_do(teachers, students):
    pairs = pickle.loads(pickle.dumps(teach(collate_fn=teachers, mask=1, top_k=3).paired_with(TEXTS)))
    for batch, records in DataLoader(pairs, 5, True, collate_fn=partial(collate_records, collate_fn=students)):
        assert_in_place(*batch, records)
    with pytest.raises(ConfigurationError, match="cannot be placed"):
        collate_records([pairs[0], pairs[1]], lambda texts: pad([text[:2] for text in texts]))


@pytest.mark.parametrize("collate_fn", [pad, left])
def test_logits_that_are_shifted_against_the_input(collate_fn):
    def both_real(batch):
        return batch[1][:, 1:] * batch[1][:, :-1]

    rows = teach(TEXTS, collate_fn, lambda self, batch: self(batch[0])[:, :-1], mask=lambda b: b[1][:, 1:], top_k=3)
    batch, records = collate_records(list(rows.paired_with(TEXTS)), pad)
    assert_in_place(batch[0][:, :-1], both_real(batch), records)
    assert top_k_distillation_loss(Tagger()(batch[0])[:, :-1], records) < 1e-5


@pytest.mark.thorough
def test_pairs_and_token_batches_work_in_spawned_workers():
    rows = teach(mask=1, top_k=3)
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    for tokens, records in DataLoader(rows.paired_with(TEXTS), 5, True, collate_fn=collate_records, **options):
        assert_in_place(tokens, tokens > 0, records)
    assert sum(map(len, DataLoader(rows.token_batches("logits/values", 8), None, **options))) == sum(map(len, TEXTS))


class Student(Tagger):
    def training_step(self, batch, batch_idx):
        tokens, records = batch
        return {"loss": top_k_distillation_loss(self(tokens), records, 2), "num_items": records["mask"].sum()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def distil(setup):
    student, rows = Student(seed=2), load_activations("out")
    data = DataLoader(rows.paired_with(TEXTS), 2, collate_fn=collate_records)
    setup.trainer().fit(student, data)
    probe = Tagger(step=lambda self, batch: seen.append(batch) if not self.trainer.is_filler_batch else None)
    seen = []
    setup.trainer().validate(probe, DataLoader(rows.token_batches("logits/logsumexp", 8), None), verbose=False)
    return student.state_dict(), torch.cat(seen)


def test_ranks_share_the_pairs_and_the_tokens_and_learn_as_from_a_live_teacher():
    teach(mask=1, top_k=20)
    teacher, student = Tagger(), Student(seed=2)
    optimizer = student.configure_optimizers()
    for tokens in DataLoader(TEXTS, 4, collate_fn=torch.cat):
        log_q, p = (student(tokens) / 2).log_softmax(1), (teacher(tokens).detach() / 2).softmax(1)
        optimizer.zero_grad()
        (4 * torch.nn.functional.kl_div(log_q, p, reduction="batchmean")).backward()
        optimizer.step()
    states, tokens = zip(*Setup("ddp", 2).run(distil), strict=True)
    assert_close(states[0], student.state_dict())
    assert_close(torch.cat(tokens).sort().values, torch.cat(logits_of(TEXTS)).logsumexp(1).sort().values)
