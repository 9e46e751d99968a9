"""Our folders in Optimum itself, beside our own bundles."""

import json

import numpy as np
import pytest

import edgellm
from edgellm import EdgellmError
from tests.support import ROOT, bundle_logits, error_of, needs, run_python, token_ids

IN_OPTIMUM = """
import json, sys, numpy, torch, transformers
from optimum import onnxruntime
for folder, kind, rows in json.loads(sys.argv[1]):
    model = getattr(onnxruntime, f"ORTModelFor{kind}").from_pretrained(folder)
    longest, left = max(map(len, rows)), kind == "CausalLM"
    pads = [[1] * (longest - len(row)) for row in rows]
    ids = torch.tensor([pad + row if left else row + pad for row, pad in zip(rows, pads)])
    mask = (ids != 1).long()
    if left:
        new = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=6, min_new_tokens=6,
                             pad_token_id=1, return_dict_in_generate=True, output_logits=True)
        numpy.savez(f"{folder}.npz", torch.stack(new.logits, 1), new.sequences[:, longest:])
        continue
    types = {"token_type_ids": ids * 0} if "token_type_ids" in model.input_names else {}
    result = model(input_ids=ids, attention_mask=mask, **types)
    parts = [torch.stack([*result.values()], -1)] if kind == "QuestionAnswering" else [result[0]]
    numpy.savez(f"{folder}.npz", *parts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert model(**tokenizer("a cat", "b", return_tensors="pt"))
"""
ROWS = [
    ("bert", "fp32", "FeatureExtraction"),
    ("bert", "int8", "FeatureExtraction"),
    ("bert-token", "fp32", "TokenClassification"),
    ("bert-answer", "fp32", "QuestionAnswering"),
    ("distilbert", "int4", "SequenceClassification"),
    ("roberta", "fp32", "MaskedLM"),
    ("deberta-2", "fp32", "TokenClassification"),
    ("llama-gqa-tied", "int4", "CausalLM"),
    ("gpt2", "fp32", "CausalLM"),
    ("qwen3", "fp32", "CausalLM"),
    ("mistral", "fp32", "CausalLM"),
    ("bloom", "fp32", "CausalLM"),
]


def test_optimum_loads_our_folders_and_gives_our_outputs(checkpoint, bundle, tmp_path):
    overlay = ROOT / "build" / "optimum"
    needs(overlay.exists(), "Optimum, which `make test` installs")
    texts, jobs = [token_ids(30), token_ids(11)[::-1]], []
    for index, (name, precision, kind) in enumerate(ROWS):
        edgellm.export(checkpoint(name), tmp_path / str(index), precision, "rtn", format="optimum")
        jobs.append((str(tmp_path / str(index)), kind, texts))
    run_python(IN_OPTIMUM, json.dumps(jobs), PYTHONPATH=str(overlay))

    for (name, precision, kind), (folder, *_) in zip(ROWS, jobs, strict=True):
        model = edgellm.load(bundle(name, precision))
        outputs, *written = np.load(f"{folder}.npz").values()
        for row, text in enumerate(texts):
            if kind == "CausalLM":
                ours = bundle_logits(model, text + written[0][row, :-1].tolist())[-6:]
            else:
                ours = model.head(text)[0 if kind == "SequenceClassification" else slice(None)]
            theirs = outputs[row][: len(ours)]
            if precision == "fp32":
                np.testing.assert_allclose(theirs, ours, atol=2e-4, err_msg=name)
            elif kind == "SequenceClassification":  # too few outputs to have a spread
                np.testing.assert_allclose(theirs, ours, atol=0.1, err_msg=name)
            else:  # the two quantize their activations in different ways
                assert error_of(theirs, ours) < 0.05, name


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("mamba", "recurrent state"),
        ("mixtral", "experts"),
        ("gemma4-e2b", "share another's KV"),
        ("dpr-question", "head's output"),
    ],
)
def test_other_families_are_refused_with_the_reason(name, reason, checkpoint, tmp_path):
    with pytest.raises(EdgellmError, match=reason):
        edgellm.export(checkpoint(name), tmp_path / "out", format="optimum")
    assert not (tmp_path / "out").exists()
