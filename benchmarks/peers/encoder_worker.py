"""One turn of embedding or of translating, in a process of its own: JSON in, and JSON out."""

import json
import shutil
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

_FLOAT = 1  # as ONNX numbers its types
Work = Callable[[list[str]], Any]


def _ours(job: dict[str, Any]) -> Work:
    import edgellm

    model, count = edgellm.load(job["path"], threads=job["threads"]), job.get("new_tokens")
    if not count:
        return model.embed
    return lambda texts: [
        "".join(model.generate(t, max_tokens=count, min_tokens=count)) for t in texts
    ]


def _build(job: dict[str, Any], kind: Any) -> None:
    """Optimum's own export, graph optimizations if asked for, and dynamic INT8."""
    from optimum import onnxruntime as ort

    floats, folder = Path(job["path"] + "-floats"), Path(job["path"] + "-partial")
    model = kind.from_pretrained(job["source"], export=True)
    model.save_pretrained(floats)
    if job["optimized"]:
        settings = ort.AutoOptimizationConfig.O2()
        ort.ORTOptimizer.from_pretrained(model).optimize(settings, floats, file_suffix="")
    # AVX2 multiplies signed weights faster, but is safe from overflow only with 7 bits.
    preset = ort.AutoQuantizationConfig.avx512 if job["signed"] else ort.AutoQuantizationConfig.avx2
    settings = preset(is_static=False, per_channel=job["signed"], reduce_range=job["signed"])
    # After the optimizations, the quantizer cannot infer types, and Optimum cannot tell it one.
    quantization = import_module("onnxruntime.quantization.onnx_quantizer")
    quantization.ONNXQuantizer._get_default_tensor_type = lambda *_: _FLOAT
    for graph in floats.glob("*.onnx"):
        quantizer = ort.ORTQuantizer.from_pretrained(floats, file_name=graph.name)
        quantizer.quantize(settings, folder, file_suffix="")
    shutil.rmtree(floats)
    folder.rename(job["path"])


def _optimum(job: dict[str, Any]) -> Work:
    import onnxruntime
    import torch
    from optimum import onnxruntime as ort
    from transformers import AutoTokenizer

    count = job.get("new_tokens")
    kind = ort.ORTModelForSeq2SeqLM if count else ort.ORTModelForFeatureExtraction
    if not Path(job["path"]).exists():
        _build(job, kind)
    torch.set_num_threads(1)  # its threads would only spin on ONNX Runtime's cores
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    # An encoder-decoder has three sessions, whose idle threads would otherwise keep spinning.
    options.add_session_config_entry("session.force_spinning_stop", str(int(job["stop_spinning"])))
    model = kind.from_pretrained(job["path"], session_options=options)
    tokenizer: Any = AutoTokenizer.from_pretrained(job["source"])

    def answer(text: str) -> str:
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count)[0]
        return tokenizer.decode(ids, skip_special_tokens=True)

    def embed(texts: list[str]) -> Any:
        order, size, parts = np.argsort([len(text) for text in texts]), job["batch"], []
        for at in range(0, len(texts), size):
            inputs = tokenizer(
                [texts[i] for i in order[at : at + size]], padding=True, return_tensors="np"
            )
            mask = inputs["attention_mask"][..., None].astype(np.float32)
            parts.append((model(**inputs).last_hidden_state * mask).sum(1))
        vectors = np.concatenate(parts)[order.argsort()]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return (lambda texts: list(map(answer, texts))) if count else embed


def main(job: dict[str, Any]) -> dict[str, Any]:
    work = (_ours if job["engine"] == "edgellm" else _optimum)(job)
    runs = []
    for size in job.get("batches", [None]):
        job["batch"] = size
        work(job["texts"][:: max(1, len(job["texts"]) // 16)][:16])
        started = time.perf_counter()
        results = np.asarray(work(job["texts"])).tolist()
        runs.append({"seconds": time.perf_counter() - started, "results": results})
    return min(runs, key=lambda run: run["seconds"])


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
