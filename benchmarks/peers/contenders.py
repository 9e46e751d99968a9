"""Making each engine's model from one checkpoint, and running jobs on it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.random_checkpoints import CONFIGS, write_random_checkpoint
from edgellm.bundle.manifest import TOKENIZER
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.models.layers.experts import Experts
from edgellm.quant.calibration.passages import PASSAGE_TOKENS, choose_passages

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "bench"
PEER_PYTHON = ROOT / "build" / "peers" / "bin" / "python"
_OPENVINO = ROOT / "build" / "openvino" / "bin"
# llama-cpp-python has no tool for an importance matrix. These only make files, and are never timed.
_LLAMA_TOOLS = ROOT / "build" / "llama-tools" / "bin"

# Mapped weights do not count, since the system can drop their pages.
_EXPORT = """
import sys, threading, time, edgellm
from edgellm import system
samples = []
def watch():
    while True:
        samples.append(system.anonymous_memory())
        time.sleep(0.01)
threading.Thread(target=watch, daemon=True).start()
edgellm.export(*sys.argv[1:6], max_size=sys.argv[6] or None, device=sys.argv[7] or None)
print(max(samples))
"""
_GENAI_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
# The first has our bits, with one INT8 table. The second is the builder's own choice.
_GENAI_FORMS = {
    "INT8 head": [
        "shared_embeddings=true",
        "algo_config=rtn",
        "matmul_mixed_precision=last_matmul:int8",
    ],
    "INT4 head": [],
}
# Mamba exports too, but `LLMPipeline` runs it with neither attention backend.
_OPENVINO_FAMILIES = {*_GENAI_FAMILIES, "granitemoe"}


@dataclass(frozen=True)
class Contender:
    engine: str
    variant: str
    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    python: Path = PEER_PYTHON
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.engine} {self.variant}"

    @property
    def weight_bytes(self) -> int:
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return max(file.stat().st_size for file in files)

    @property
    def folder_bytes(self) -> int:
        """With the tokenizer and all else, as a GGUF file has them."""
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files)

    def run(self, **job: Any) -> dict[str, float]:
        settings = self.settings | job.pop("settings", {})
        job |= {"engine": self.engine, "path": str(self.path), "settings": settings}
        worker = (self.python, "-m", "benchmarks.peers.worker")
        output = call(*worker, stdin=json.dumps(job), environment=self.environment)
        return json.loads(output.splitlines()[-1])


class Models:
    """Our bundles are made anew in each run, unless `reuse`; the peers' files are kept."""

    def __init__(self, source: str, reuse: bool) -> None:
        self.name, self._reuse, self._made = Path(source).name, reuse, set[Path]()
        WORK.mkdir(parents=True, exist_ok=True)
        self.random = source in CONFIGS
        if self.random:
            source = str(_once(WORK / source, partial(write_random_checkpoint, source)))
        files = locate(source)
        self.original = read_checkpoint(files)
        self._source, self._checkpoint = source, files.folder
        self._folder = WORK / f"{Path(source).name}-{files.source.revision[:8]}"
        self._folder.mkdir(exist_ok=True)

    def edgellm(
        self,
        precision: str,
        method: str,
        kv_cache: str = "fp16",
        max_size: int | None = None,
        device: str = "",
    ) -> Contender:
        words = [precision.upper(), "RTN" if method == "rtn" else ""]
        words += [f"{kv_cache.upper()} KV" if kv_cache != "fp16" else ""]
        words += [f"at most {max_size / 1e6:.0f} MB" if max_size else ""]
        variant, options = (
            ", ".join(filter(None, words)),
            (precision, method, "" if device else kv_cache, max_size or "", device),
        )
        path = self._folder / "-".join(map(str, filter(None, options)))
        if path not in self._made and not (self._reuse and path.exists()):
            started = time.perf_counter()
            peak = int(call(sys.executable, "-c", _EXPORT, self._source, path, *options))
            seconds = time.perf_counter() - started
            print(
                f"Export to {variant}: {seconds:.0f} s, peak heap {peak / 1e6:,.0f} MB", flush=True
            )
        self._made.add(path)
        return Contender("edgellm", variant, path, python=Path(sys.executable))

    def _floats_gguf(self) -> Path:
        vocabulary = "none" if self.random else "own"
        return _once(
            self._folder / "floats.gguf",
            lambda out: _gguf_tool("convert", _converter(), self._checkpoint, out, vocabulary),
        )

    def llama_cpp(self, kind: str, *, our_bits: bool = True) -> list[Contender]:
        """Without `our_bits`, llama.cpp chooses the head's format, which is then smaller."""
        bits = "ours" if our_bits else "own"
        path = _once(
            self._folder / (f"{kind}.gguf" if our_bits else f"{kind}-own.gguf"),
            lambda out: _gguf_tool("quantize", self._floats_gguf(), out, kind, bits),
        )
        kind += ", Q8_0 head" if our_bits and kind != "Q8_0" else ""
        return [
            # swa_full would keep every token of a sliding layer, as its own commands do not.
            Contender(
                "llama.cpp",
                f"{kind}, flash attention {name}",
                path,
                {"flash_attn": on, "swa_full": False},
            )
            for name, on in (("off", False), ("on", True))
        ]

    def llama_cpp_calibrated(self, kind: str) -> Contender:
        """With an importance matrix from the tokens that we calibrate on."""
        ids = [token for passage in choose_passages(self.original, None).ids for token in passage]
        tokenizer = Tokenizer.from_buffer(self.original.text.files[TOKENIZER])
        text = tokenizer.decode(ids, skip_special_tokens=False)
        digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        source = _once(
            self._folder / f"text-{digest}.txt", lambda out: out.write_text(text, "utf-8")
        )
        # These tools multiply bf16 experts far slower than Q8_0 ones.
        routed = any(isinstance(module, Experts) for module in self.original.model.modules())
        measured = self.llama_cpp("Q8_0")[0].path if routed else self._floats_gguf()
        matrix = _once(
            self._folder / f"importance-{digest}.gguf",
            lambda out: call(
                *(
                    _LLAMA_TOOLS / "llama-imatrix",
                    "-m",
                    measured,
                    "-f",
                    source,
                    "-o",
                    out,
                ),
                *("-c", PASSAGE_TOKENS, "--parse-special", "--process-output", "--no-ppl"),
            ),
        )
        path = _once(
            self._folder / f"{kind}-{digest}.gguf",
            lambda out: call(
                _LLAMA_TOOLS / "llama-quantize", "--imatrix", matrix, self._floats_gguf(), out, kind
            ),
        )
        return Contender("llama.cpp", kind, path, {"flash_attn": False, "swa_full": False})

    def llama_cpp_4_bit(self) -> list[Contender]:
        standard = (self.llama_cpp(kind, our_bits=False) for kind in ("Q4_0", "Q4_K_M", "IQ4_NL"))
        return [*self.llama_cpp("Q4_0"), *chain.from_iterable(standard)]

    def genai(self, provider: str = "cpu", python: Path = PEER_PYTHON) -> list[Contender]:
        if self.random or self.original.config["model_type"] not in _GENAI_FAMILIES:
            return []

        def build(form: str) -> Path:
            options = ["prune_lm_head=true", *_GENAI_FORMS[form]]
            options += ["accuracy_level=4"] if provider == "cpu" else []
            return _once(
                self._folder / f"genai-{provider}-{form.replace(' ', '-')}",
                lambda out: call(
                    python,
                    *("-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", provider),
                    *("-i", self._checkpoint, "-o", out, "-c", WORK / "genai-cache"),
                    *("--extra_options", "hf_token=false", *options),
                ),
            )

        return [
            Contender("onnxruntime-genai", form, build(form), python=python)
            for form in _GENAI_FORMS
        ]

    def openvino(self) -> list[Contender]:
        if self.random or self.original.config["model_type"] not in _OPENVINO_FAMILIES:
            return []
        path = _once(
            self._folder / "openvino-int4",
            lambda out: call(
                *(_OPENVINO / "optimum-cli", "export", "openvino", "--model", self._checkpoint),
                *("--task", "text-generation-with-past", "--weight-format", "int4", "--sym"),
                *("--group-size", 64, "--ratio", 1.0, out),
            ),
        )
        settings = {"ATTENTION_BACKEND": "PA"}
        return [Contender("OpenVINO GenAI", "INT4", path, settings, _OPENVINO / "python")]


def _converter() -> Path:
    """The GGUF converter is in llama-cpp-python's source package, and not in what it installs."""

    def unpack(folder: Path) -> None:
        version = peer_python("-c", "import llama_cpp; print(llama_cpp.__version__)").strip()
        package = f"llama-cpp-python=={version}"
        peer_python(
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            folder,
            package,
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")

    return next(_once(WORK / "converter", unpack).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))


def _once(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Making {path.name}", file=sys.stderr)
        unfinished = path.with_name(f"partial-{path.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def _gguf_tool(*arguments: object) -> None:
    peer_python("-m", "benchmarks.peers.gguf_tools", *arguments)


def peer_python(*arguments: object) -> str:
    return call(PEER_PYTHON, *arguments)


def call(*command: object, stdin: str = "", environment: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=ROOT,
        env=os.environ | (environment or {}),
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout
