"""`--avx2`: every engine held to AVX2, on a CPU that has more."""

import os
from dataclasses import replace

from benchmarks.peers.contenders import ROOT, Contender

PARTS = ("speed", "int8", "depth")
_ENVIRONMENTS = {
    "llama.cpp": {"PYTHONPATH": str(ROOT / "build" / "llama-avx2")},
    # One caps oneDNN, and the other OpenVINO's own kernels, such as attention. bf16 is then off.
    "OpenVINO GenAI": {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"},
}


def hold_ours() -> None:
    """In this process, which measures the peak and single steps, and in its workers."""
    os.environ["EDGELLM_KERNELS"] = "avx2"
    print("Held to AVX2, but for the stock ONNX Runtime operators between our kernels.")


def hold_peers(peers: list[Contender]) -> list[Contender]:
    for engine in sorted({peer.engine for peer in peers} - {*_ENVIRONMENTS}):
        print(f"{engine} cannot be held to AVX2, and is left out.")
    held = (peer for peer in peers if peer.engine in _ENVIRONMENTS)
    return [replace(peer, environment=_ENVIRONMENTS[peer.engine]) for peer in held]
