import functools
import os
import shutil

import pytest
import torch
from hypothesis import settings

import edgellm
from tests.cases import CASES
from tests.support import edit_tensors, random_model, save_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["EDGELLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A case's saved checkpoint. Tests share it, so they must not change it."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        random_model(CASES[name].model_type, CASES[name].config).save_pretrained(folder)
        edit_tensors(folder, lambda t: t.update({k: torch.randn(16) for k in CASES[name].unused}))
        if CASES[name].model_type == "llama":
            save_tokenizer(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """A case's bundle, also shared."""

    @functools.cache
    def make(name="llama-gqa-tied", precision="fp32"):
        folder = tmp_path_factory.mktemp(f"{name}-{precision}")
        precision, _, kv_cache = precision.removesuffix("-kv").partition("+")
        edgellm.export(checkpoint(name), folder, precision, kv_cache=kv_cache or None)
        return folder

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
