"""The self-check of an Optimum folder, through the inputs and outputs that Optimum uses."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgellm.bundle.formats import FORMATS
from edgellm.bundle.manifest import GRAPH, WEIGHTS, Method
from edgellm.bundle.steps import packed_texts
from edgellm.checkpoints.source import SourceModel
from edgellm.devices import host
from edgellm.exporters.self_check.verdict import Check, judge
from edgellm.exporters.self_check.weights import AuditedWeights
from edgellm.exporters.taps import Values, tapped_graph
from edgellm.models.reference.runner import Reference
from edgellm.models.reference.streaming import ActivationHook
from edgellm.quant.activations import matmul_input
from edgellm.quant.weights_file import Plan
from edgellm.runtime.backends.onnx.session import WEIGHTS_FOLDER, session_options
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS

_TOKENS = 24


def check_folder(folder: Path, source_model: SourceModel, plan: Plan, method: Method) -> Check:
    model = source_model.model
    encoding = source_model.text.encoding
    ids = np.random.default_rng(0).integers(model.vocab_size, size=min(_TOKENS, model.context))
    exported = _run(folder, ids[None], answers=model.task == "question-answering")
    weights = AuditedWeights(source_model.weights, folder / WEIGHTS, plan, method)
    reference = Reference(model, weights)

    def in_torch(hook: ActivationHook | None) -> Tensor:
        if not encoding:
            return reference.logits(ids.tolist(), hook=hook)
        # A classifier has outputs for the first token alone.
        logit_indices = np.arange(1 if model.task == "sequence-classification" else len(ids))
        step = packed_texts([ids.tolist()], encoding.padding_id) | {"wanted": logit_indices}
        outputs, hidden = reference.encode(step, hook)
        return hidden if model.task == "embedding" else outputs

    def quantized(name: str, x: Tensor) -> Tensor:
        return matmul_input(x, FORMATS[plan[name].format], kernels=None)

    check = judge(model, exported, partial(in_torch, None), partial(in_torch, quantized))
    return weights.or_failure(check)


def _run(folder: Path, row: np.ndarray, *, answers: bool) -> Values:
    graph, taps = tapped_graph(folder / GRAPH)
    options = session_options((), None, host.default_threads())
    options.add_session_config_entry(WEIGHTS_FOLDER, str(folder.resolve()))
    session = EXECUTION_PROVIDERS["cpu"].open_session(graph, options)
    given = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": row * 0}
    given["position_ids"] = np.arange(row.size)[None]
    empty_cache = np.empty((1, 1, 0, 1), np.float32)
    inputs = {
        x.name: empty_cache if len(x.shape) == 4 else given[x.name] for x in session.get_inputs()
    }
    outputs = list(map(torch.from_numpy, session.run(None, inputs)))
    head = torch.stack(outputs[:2], dim=-1) if answers else outputs[0]
    residuals = zip(taps, outputs[len(outputs) - len(taps) :], strict=True)
    return dict(residuals, logits=head.reshape(-1, head.shape[-1]))
