"""The same weights through IREE and through ONNX Runtime."""

import sys
from pathlib import Path

import edgellm
from benchmarks.peers.contenders import Contender, Models
from benchmarks.suites.quality import compare_drift
from benchmarks.suites.speed import compare_speed
from edgellm.analysis.drift.passages import passages
from edgellm.models.reference.runner import Reference

_CHUNKS = 8
_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def compare_engines(
    models: Models, text: str, prompt: list[int], threads: int, rounds: int
) -> None:
    reference = Reference(models.original.model, models.original.weights)
    for options in (("fp32", "rtn", "fp32"), ("int4", "gptq", "fp16")):
        onnx = models.edgellm(*options)
        path = onnx.path.with_name(f"{onnx.path.name}-mlir")
        edgellm.export(onnx.path, path, format="mlir")
        iree = Contender("edgellm", f"{onnx.variant}, IREE", path, python=Path(sys.executable))
        model = edgellm.load(path)
        print(f"\n{iree.label}: {''.join(model.chat(_QUESTION, max_tokens=20, temperature=0))!r}")
        compare_speed(iree, [onnx], prompt, threads, rounds)
        compare_drift([iree, onnx], reference, passages(model, text, _CHUNKS), threads)
