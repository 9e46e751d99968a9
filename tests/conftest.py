import edgellm  # first, so that it turns off telemetry before ONNX Runtime starts

# isort: split
import functools
import gc
import hashlib
import os
import shutil
from unittest import mock

import onnx_ir as ir
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from torch.onnx._internal.exporter._registration import onnxscript_apis

from edgellm.exporters import contents
from edgellm.exporters.capture import PARAMETER_PREFIX
from tests.cases import CASES
from tests.encoder_cases import SEQ2SEQ, WITH_ENCODERS
from tests.support import (
    ROOT,
    edit_tensors,
    export_int5,
    random_model,
    save_tokenizer,
    save_word_tokenizer,
)

WITH_TOKENIZERS = {"llama", "mixtral", "jamba", "retnet", "gemma4_text", "deepseek_v4", "reformer"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
if not os.environ.get("EDGELLM_TEST_GPU"):
    # Before ONNX Runtime loads, since it looks for adapters only once.
    driver = next(ROOT.glob("build/tools/vulkan/share/vulkan/icd.d/*.json"), "")
    os.environ |= {"VK_DRIVER_FILES": str(driver), "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the other workers have the other cores
# Torch would spend most of a second on this list at each export.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of Torch and transformers


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["EDGELLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def captured_once(once):
    """Capture is most of a tiny export's time, and depends on neither weights nor device."""
    capture = contents.step_graphs

    def save(original, state, folder):
        graphs = capture(original, state)
        folder.mkdir()
        for index, (name, model) in enumerate(graphs.items()):
            for key, value in model.graph.initializers.items():
                if key.startswith(PARAMETER_PREFIX):  # it has no values yet
                    value.const_value = ir.ExternalTensor(
                        "none", 0, 0, value.dtype, shape=value.shape, name=key
                    )
            ir.save(model, folder / f"{index} {name}", format="protobuf")

    def remembered(original, state):
        key = hashlib.sha256(repr((original.config, state)).encode()).hexdigest()
        folder = once(f"capture-{key}", functools.partial(save, original, state))
        return {p.name[2:]: ir.load(p, format="protobuf") for p in sorted(folder.iterdir())}

    with mock.patch.object(contents, "step_graphs", remembered):
        yield


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """A folder that is made once for all tests and workers, so none may change it."""
    base = tmp_path_factory.getbasetemp()
    shared = base if worker_id == "master" else base.parent

    def make(name, fill):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                fill(folder)
                done.touch()
        return folder

    return make


@pytest.fixture(scope="session")
def checkpoint(once):
    def save(case, folder):
        random_model(case.model_type, case.config).save_pretrained(folder)
        edit_tensors(folder, lambda t: t.update({k: torch.randn(16) for k in case.unused}))
        if case.model_type in WITH_TOKENIZERS:
            save_tokenizer(folder)

    def save_with_encoder(name, folder):
        case = WITH_ENCODERS[name]
        random_model(case.architecture, case.config).save_pretrained(folder)
        (save_tokenizer if name in SEQ2SEQ else save_word_tokenizer)(folder)

    def make(name):
        fill = (save, CASES[name]) if name in CASES else (save_with_encoder, name)
        return once(f"checkpoint-{name}", functools.partial(*fill))

    return make


@pytest.fixture(scope="session")
def bundle(checkpoint, once):
    def make(name="llama-gqa-tied", precision="fp32", device=None):
        weights, _, kv_cache = precision.removesuffix("-kv").partition("+")
        if device:
            source = make(name, precision) if weights == "int5" else checkpoint(name)
            options = {} if weights == "int5" else {"precision": weights, "method": "rtn"}
            return once(
                f"bundle-{name}-{precision}-{device}",
                lambda out: edgellm.export(source, out, device=device, **options),
            )
        if weights == "int5":
            return once(
                f"bundle-{name}-{precision}", functools.partial(export_int5, checkpoint(name))
            )
        return once(
            f"bundle-{name}-{precision}",
            lambda out: edgellm.export(checkpoint(name), out, weights, "rtn", kv_cache or None),
        )

    return make


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "checkpoint")


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle(), tmp_path / "bundle")


@pytest.fixture(params=["1", "portable", "0"], ids=["native", "portable", "functions"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("EDGELLM_KERNELS", request.param)
    return request.param
