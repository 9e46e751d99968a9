"""Our declarations of ONNX Runtime's C interface against its own header."""

import os
import re
import subprocess
from pathlib import Path

from tests.support import ROOT, needs

PROGRAM = """
#include "onnxruntime_c_api.h"
#include "ort/abi.h"
using namespace edgellm::ort;
#define CHECK(name, index, ...) static_assert(offsetof(OrtApi, name) == index * sizeof(void*));
EDGELLM_ORT_FUNCTIONS(CHECK)
EDGELLM_NEWER_ORT_FUNCTIONS(CHECK)
static_assert(offsetof(OrtApiBase, GetVersionString) == offsetof(ApiBase, GetVersionString));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi));
static_assert(kInvalidArgument == ORT_INVALID_ARGUMENT && OrtMemTypeDefault == 0);
static_assert(int(Presence::Required) == INPUT_OUTPUT_REQUIRED);
static_assert(int(Presence::Optional) == INPUT_OUTPUT_OPTIONAL);
"""
TYPES = {
    "Any": "UNDEFINED",
    "Float": "FLOAT",
    "Uint8": "UINT8",
    "Int8": "INT8",
    "Int64": "INT64",
    "Half": "FLOAT16",
}


def test_every_slot_and_field_is_where_onnxruntime_has_it():
    prefix = Path(os.environ.get("ONNXRUNTIME_PREFIX", ROOT / "build/tools/onnxruntime-cpp"))
    header = next(prefix.glob("include/**/onnxruntime_c_api.h"), None)
    needs(header, "conda-forge's onnxruntime-cpp, which .ci/run installs")

    struct = (ROOT / "kernels/ort/abi.h").read_text().split("struct CustomOp {")[1].split("};")[0]
    fields = [re.search(r"\(\*(\w+)\)|(\w+)$", line) for line in struct.split(";")[:-1]]
    names = [field[1] or field[2] for field in fields]
    assert {"version", "KernelComputeV2", "GetEndVersion"} < set(names)
    checks = [f"offsetof(OrtCustomOp, {name}) == offsetof(CustomOp, {name})" for name in names]
    checks += [f"int(Type::{k}) == ONNX_TENSOR_ELEMENT_DATA_TYPE_{v}" for k, v in TYPES.items()]
    done = subprocess.run(
        [
            "c++",
            "-std=c++17",
            "-fsyntax-only",
            f"-I{header.parent}",
            f"-I{ROOT}/kernels",
            "-xc++",
            "-",
        ],
        input=PROGRAM + "".join(f"static_assert({check});\n" for check in checks),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
