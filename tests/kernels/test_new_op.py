"""docs/adding-an-op.md as it is written, and the schemas' generated header."""

import re
import runpy
import shutil
import subprocess
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import edgellm
from edgellm.errors import EdgellmError
from edgellm.exporters.onnx.fallbacks import FALLBACKS
from edgellm.exporters.onnx.gpu.cuda import CUDA
from edgellm.models.families.llama import Model
from edgellm.ops.schema import BY_OVERLOAD, SCHEMAS
from tests.support import ROOT, edit_json

PAGE = (ROOT / "docs/adding-an-op.md").read_text()
GENERATOR = runpy.run_path(str(ROOT / "kernels/generate_schemas.py"))


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)\n```", PAGE, re.DOTALL)


DEFINITION, FALLBACK, LOWERING = blocks("python")
LACKS_THE_OP, LACKS_THE_ATTRIBUTE = map(re.escape, blocks("text"))


@pytest.fixture
def soft_cap():
    with ExitStack() as stack:
        for table in (SCHEMAS, BY_OVERLOAD, FALLBACKS.ops, CUDA.ops):
            stack.enter_context(mock.patch.dict(table))
        names = {}
        exec(DEFINITION, names)
        yield names["soft_cap"]


@pytest.fixture
def export(soft_cap, checkpoint, tmp_path, monkeypatch):
    """Exports a Llama whose logits pass through the new op."""
    source = shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "source")
    forward = Model.forward

    def export(shift, **options):
        edit_json(source / "config.json", shift=shift)  # captures are shared by config
        monkeypatch.setattr(Model, "forward", lambda *given: soft_cap(forward(*given), 2.0, shift))
        return edgellm.export(source, tmp_path / "out", "fp32", **options)

    return export


def test_a_definition_and_a_fallback_are_enough_for_the_cpu(bundle, export):
    def logits(folder):
        return torch.as_tensor(edgellm.load(folder).start().feed([5, 6, 7]))

    plain = logits(bundle())
    with pytest.raises(EdgellmError, match=r"needs soft_cap, .* needs a fallback"):
        export(0.5)
    exec(FALLBACK, {})
    assert_close(logits(export(0.5)), (plain / 2).tanh() * 2 + 0.5)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("WebGPU", {"device": "webgpu"}),
        ("MLIR", {"format": "mlir"}),
        ("Optimum", {"format": "optimum"}),
    ],
)
def test_a_target_without_the_op_refuses_it_by_name(target, options, export):
    with pytest.raises(EdgellmError, match=LACKS_THE_OP.replace("CUDA", target)):
        export(0.5, **options)


def test_a_lowering_serves_only_the_attributes_that_it_lists(export):
    with pytest.raises(EdgellmError, match=LACKS_THE_OP):
        export(0.5, device="cuda")
    exec(LOWERING, {})
    with pytest.raises(EdgellmError, match=LACKS_THE_ATTRIBUTE):
        export(0.5, device="cuda")
    assert export(0.0, device="cuda").provider == "cuda"


def test_the_kernel_compiles_against_the_generated_header(soft_cap, tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/schemas.h").write_text(GENERATOR["header"](SCHEMAS.values()))
    (kernel,) = blocks("cpp")
    source = f'#include "cpu/ops.h"\nnamespace edgellm {{\n{kernel}\n}}'
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{tmp_path}", f"-I{ROOT}/kernels"]
    subprocess.run([*command, "-xc++", "-"], input=source, text=True, check=True)


def test_the_committed_header_is_current():
    current = GENERATOR["header"](SCHEMAS.values())
    assert GENERATOR["HEADER"].read_text() == current, "run python kernels/generate_schemas.py"
