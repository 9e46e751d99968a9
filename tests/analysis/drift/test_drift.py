import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

import edgellm
from edgellm import EdgellmError
from edgellm.analysis.drift import metrics
from edgellm.analysis.drift.passages import default_text, documents_of, passages
from edgellm.runtime.sequence import Sequence
from edgellm.testing import assert_drift
from tests.support import BOS, bundle_logits, edit_json, reference_logits

TEXT = default_text()[:1500]


def test_figures_equal_a_separate_calculation(bundle, checkpoint):
    folder = bundle(precision="int4")
    model = edgellm.load(folder)
    cut = passages(model, TEXT, 2)
    assert [(len(passage), passage[0]) for passage in cut] == [(512, BOS)] * 2
    ours, theirs = (
        torch.cat([torch.tensor(run(p[:-1])[256:]) for p in cut]).double().log_softmax(1)
        for run in (
            lambda ids: bundle_logits(model, ids),
            lambda ids: reference_logits(checkpoint("llama-gqa-tied"), ids),
        )
    )
    targets = torch.tensor([token for passage in cut for token in passage[257:]])

    drift = edgellm.measure_drift(folder, text=TEXT, chunks=2)
    assert drift.tokens == 510
    kl = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert drift.mean_kl == pytest.approx(float(kl), rel=1e-3)
    each = functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    assert drift.p99_kl == pytest.approx(float(each.quantile(0.99)), rel=1e-2)
    assert drift.max_kl == pytest.approx(float(each.max()), rel=1e-2)
    late = [band for band in drift.by_position if band.first >= 256]
    assert sum(b.mean_kl * b.tokens for b in late) == pytest.approx(drift.mean_kl * 510)
    assert sum(band.tokens for band in drift.by_position) == 2 * 511
    for name, (low, high) in drift.intervals.items():
        assert low <= getattr(drift, name) <= high, name
    assert drift.same_top_token == pytest.approx(
        (ours.argmax(1) == theirs.argmax(1)).double().mean()
    )
    for actual, logits in ((drift.perplexity, ours), (drift.reference_perplexity, theirs)):
        assert actual == pytest.approx(float(functional.nll_loss(logits, targets).exp()), rel=1e-4)


def test_intervals_cover_the_true_mean_when_passages_differ():
    rng, covered = np.random.default_rng(0), 0
    blank = metrics.score(*np.zeros((2, 8, 2), np.float32), [0] * 8)
    for _ in range(20):
        passages = [blank.copy() for _ in range(16)]
        for passage in passages:
            passage["kl"] = rng.normal(1, 0.2) + rng.normal(0, 0.01, 8)
        low, high = metrics.intervals(passages)["mean_kl"]
        covered += low < 1 < high
        assert high - low < 0.35
    assert covered >= 17


def test_intervals_cover_it_with_few_passages_too(monkeypatch):
    monkeypatch.setattr(metrics, "_RESAMPLES", 20)
    rng, widths, covered = np.random.default_rng(0), [], 0
    blank = metrics.score(*np.zeros((2, 256, 2), np.float32), [0] * 256)
    for _ in range(100):
        passages = [blank.copy() for _ in range(4)]
        for passage in passages:
            passage["kl"] = rng.normal(1, 0.2) + rng.normal(0, 0.01, 256)
        low, high = metrics.intervals(passages)["mean_kl"]
        covered += low < 1 < high
        widths.append(high - low)
    assert covered >= 90 and np.mean(widths) < 0.7


def test_the_first_greedy_divergence_is_that_of_transformers(bundle, checkpoint):
    model, source = edgellm.load(bundle(precision="int4")), checkpoint("llama-gqa-tied")
    found = edgellm.measure_drift(model.bundle.folder, text=TEXT, chunks=1, blame=False).greedy[0]
    ours = passages(model, TEXT, 1)[0][:32]
    theirs = list(ours)
    while ours == theirs and len(ours) < 96:
        ours.append(int(model.start().feed(ours).argmax()))
        theirs.append(int(reference_logits(source, theirs)[-1].argmax()))
    assert found.same_tokens == len(ours) - 32 - (ours != theirs)
    assert (found.bundle_token is None) == (ours == theirs)


def test_assert_drift(bundle):
    folder = bundle(precision="int4")
    options = {"text": TEXT, "chunks": 1}
    kl = assert_drift(folder, max_kl=1, min_same_top_token=0.1, blame=False, **options).mean_kl
    with pytest.raises(AssertionError, match=r"above the limit.*layer \d \(Weight quantization\)"):
        assert_drift(folder, max_kl=kl * 0.99, **options)
    with pytest.raises(AssertionError, match="top token"):
        assert_drift(folder, min_same_top_token=1, blame=False, **options)
    with pytest.raises(EdgellmError, match="needs a limit"):
        assert_drift(folder)


def test_drift_grows_as_bits_go(bundle):
    kl = [
        edgellm.measure_drift(bundle(precision=precision), text=TEXT, blame=False).mean_kl
        for precision in ("fp32", "fp16", "int8", "int4")
    ]
    assert kl == sorted(kl)
    assert kl[0] < 1e-9


def test_a_changed_or_missing_source_is_never_the_reference(own_checkpoint, bundle, tmp_path):
    exported = edgellm.export(own_checkpoint, tmp_path / "out")
    edit_json(own_checkpoint / "config.json", rms_norm_eps=0.5)
    with pytest.raises(EdgellmError, match="has changed"):
        edgellm.measure_drift(exported, text=TEXT)
    shutil.rmtree(own_checkpoint)
    with pytest.raises(EdgellmError, match=r"is gone.*--reference"):
        edgellm.measure_drift(exported, text=TEXT)
    assert edgellm.measure_drift(exported, bundle(), TEXT).mean_kl < 1e-9


def test_text_files_as_people_save_them(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("café\nau lait\n", "utf-8-sig", newline="\r\n")
    assert documents_of(path, 1) == ["café\nau lait"]
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_text("café\n", encoding)
        with pytest.raises(EdgellmError, match="Save it as UTF-8"):
            documents_of(path, 1)


def test_a_masked_language_model_has_a_kl(bundle):
    assert assert_drift(bundle("bert-masked"), max_kl=1e-9, chunks=1).measure == "label_agreement"
    with pytest.raises(AssertionError, match="mean KL"):
        assert_drift(bundle("bert-masked", "int4"), max_kl=1e-6, chunks=1)


def test_a_reply_starts_with_its_forced_bos(checkpoint, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoint("bart"), tmp_path / "source")
    edit_json(source / "generation_config.json", decoder_start_token_id=2, forced_bos_token_id=7)
    exported = edgellm.export(source, tmp_path / "out", "fp32")
    feed = Sequence.feed
    chunks = []
    monkeypatch.setattr(Sequence, "feed", lambda self, ids: chunks.append(ids) or feed(self, ids))
    assert edgellm.measure_drift(exported, text=TEXT, chunks=1).figures["mean_kl"] < 1e-9
    assert [2, 7] in chunks and [2] not in chunks


def test_too_little_text(bundle):
    with pytest.raises(EdgellmError, match="only 0 tokens"):
        edgellm.measure_drift(bundle(), text=" \n")
