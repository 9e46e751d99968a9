import edgellm  # first, so that it turns off telemetry before ONNX Runtime starts

# isort: split
import functools
import gc
import hashlib
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from torch.onnx._internal.exporter._registration import onnxscript_apis

from edgellm.exporters import contents
from edgellm.exporters.targets import iree
from edgellm.quant.calibration import passages
from tests.captures import shared_graphs
from tests.cases import CASES
from tests.encoder_cases import SEQ2SEQ, WITH_ENCODERS
from tests.support import (
    ROOT,
    edit_tensors,
    export_int5,
    random_model,
    save_tokenizer,
    save_word_tokenizer,
    without_self_check,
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
torch.fx.config.do_not_emit_stack_traces = True  # a bundle keeps none
gc.set_threshold(50_000)  # tracing allocates so much that collections would take a fifth of it


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of Torch and transformers


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["EDGELLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def captured_once(once):
    remembered = functools.partial(shared_graphs, contents.step_graphs, once)
    with mock.patch.object(contents, "step_graphs", remembered):
        yield


@pytest.fixture(scope="session", autouse=True)
def compiled_once(once):
    """IREE takes seconds for a module, and several tests export the same one."""
    compile_module = iree.compile_module

    def remembered(mlir, architecture):
        def save(folder):
            folder.mkdir()
            (folder / "module").write_bytes(compile_module(mlir, architecture))

        key = hashlib.sha256(mlir).hexdigest()
        return (once(f"module-{architecture}-{key}", save) / "module").read_bytes()

    with mock.patch.object(iree, "compile_module", remembered):
        yield


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """A folder that is made once for all tests and workers, so none may change it.

    Runs of the same sources can share these too, by naming one folder in EDGELLM_TEST_FIXTURES.
    """
    base = tmp_path_factory.getbasetemp()
    of_this_run = base if worker_id == "master" else base.parent
    shared = Path(os.environ.get("EDGELLM_TEST_FIXTURES", of_this_run))

    def make(name, fill):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # what a failed attempt left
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
    def export(name, precision, device, folder):
        weights, _, kv_cache = precision.removesuffix("-kv").partition("+")
        if weights == "int5" and device:
            edgellm.export(make(name, precision), folder, device=device)
        elif weights == "int5":
            export_int5(checkpoint(name), folder)
        elif precision == "fp32" or device == "cuda":
            # The ladder and the GPU tests hold these to as much, on more tokens.
            with without_self_check():
                edgellm.export(checkpoint(name), folder, weights, "rtn", device=device)
        else:
            options = {"kv_cache": kv_cache or None, "device": device}
            edgellm.export(checkpoint(name), folder, weights, "rtn", **options)

    def make(name="llama-gqa-tied", precision="fp32", device=None):
        key = "-".join(filter(None, ("bundle", name, precision, device)))
        return once(key, functools.partial(export, name, precision, device))

    return make


@pytest.fixture
def scratch(tmp_path):
    """For files too large to keep until the run ends."""
    yield tmp_path
    for path in tmp_path.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def downloads_to_scratch(scratch, monkeypatch):
    if os.environ.get("CI"):  # a developer would rather keep them
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(scratch / "hub"))


@pytest.fixture(scope="session")
def published(once):
    """The bundle of a small hub model that several tests use."""

    def make(source, precision="fp32"):
        name = f"{source.replace('/', '-')}-{precision}"
        return once(name, lambda folder: edgellm.export(source, folder, precision, "rtn"))

    return make


@pytest.fixture
def short_calibration(monkeypatch):
    """Tiny models need little text."""
    monkeypatch.setattr(passages, "LEAST_TOKENS", 512)
    monkeypatch.setattr(passages, "MOST_TOKENS", 512)


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "checkpoint")


@pytest.fixture
def own_bundle(bundle, tmp_path):
    return shutil.copytree(bundle(), tmp_path / "bundle")


@pytest.fixture(params=["1", "portable", "0"], ids=["native", "portable", "fallbacks"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("EDGELLM_KERNELS", request.param)
    return request.param
