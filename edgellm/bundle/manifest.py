"""`edgellm.json`, which says what a bundle holds and how to run it."""

from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.formats import Format, Layout
from edgellm.bundle.generation import GenerationDefaults
from edgellm.bundle.graphs import InputKinds
from edgellm.bundle.records import Count, Record, Size
from edgellm.bundle.state import KvDtype, KvState, StateSpec

FORMAT_VERSION = 6

MANIFEST = "edgellm.json"
GRAPH = "model.onnx"
ENCODER = "encoder.onnx"  # of an encoder-decoder
WEIGHTS = "weights.bin"
MLIR = "model.mlir"
MODULE = "model.vmfb"  # the MLIR, compiled
PARAMETERS = "weights.safetensors"  # in the place of WEIGHTS, beside MLIR
CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROJECTIONS = "projections.npz"  # of a sentence's embedding

Task = Literal[
    "text-generation",
    "text2text",
    "embedding",
    "sequence-classification",
    "token-classification",
    "question-answering",
    "fill-mask",
]
Precision = Literal["fp32", "fp16", "int8", "int4"]
Method = Literal["gptq", "rtn"]
Provider = Literal["cpu", "cuda", "webgpu"]
Dialect = Literal["linalg", "torch"]
Activations = Literal["fp32", "fp16"]

PARAMETER_SCOPE = "model"
ARCHITECTURE = r"^(x86-64-v[23]|aarch64|sm_\d{2,3}|vulkan)$"


class Source(Record, frozen=True):
    """The checkpoint that a bundle came from."""

    kind: Literal["hub", "folder"]
    location: str
    revision: str  # a commit on the hub, or the folder's fingerprint
    adapter: "Source | None" = None  # a LoRA adapter that was merged into it


class FileDigest(Record, frozen=True):
    size: Count
    sha256: str


class StoredTensor(Record, frozen=True):
    """Where one Torch parameter lies in the weights file."""

    shape: tuple[Size, ...]
    format: Format
    layout: Layout
    offset: Count
    scales_offset: Count | None = None


class EntryPoint(Record, frozen=True):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Compiled(Record, frozen=True):
    """An MLIR bundle's module."""

    dialect: Dialect
    architecture: Annotated[str, Meta(pattern=ARCHITECTURE)]
    iree: tuple[int, int]  # the version that compiled it
    entry_points: dict[str, EntryPoint]


class Manifest(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: Source
    task: Task = "text-generation"
    precision: Precision
    method: Method | None
    device: str = "cpu"  # the profile's name
    provider: Provider = "cpu"
    activations: Activations = "fp32"
    fp16_products: tuple[str, ...] = ()  # by their weights; the others would overflow
    coarse_activations: bool = False  # whether INT8 matmuls may take 8-bit activations, not 16
    required_bytes: Count = 0  # of weights, below which it cannot run without thrashing
    min_onnxruntime: tuple[int, int] | None
    compiled: Compiled | None = None
    vocab_size: Size
    context: Size
    step_tokens: Size  # the most tokens in one run of the graph
    mixed_steps: bool  # whether one run may hold prefill and decode of several sequences
    optional_logits: bool = False  # whether our kernels can run a step without logits
    whole_feeds: bool = False  # whether a token's result depends on how its input is chunked
    scratch_per_token: Count = 0  # in bytes, for a chunk of such a model
    reusable_state: bool = False  # whether a prefix's state is the same, whatever follows it
    generation: GenerationDefaults
    encoding: Encoding | None = None
    special_tokens: dict[str, str]  # variables of the chat template
    ops: tuple[str, ...]
    graphs: dict[str, InputKinds] = {}  # noqa: RUF012  # by ONNX file, or by MLIR entry point
    state: tuple[StateSpec, ...]
    host_tables: tuple[str, ...]  # tensors whose rows the runtime reads and feeds to the graph
    tensors: dict[str, StoredTensor]
    files: dict[Annotated[str, Meta(pattern=r"^\w[\w.-]*$")], FileDigest]

    @property
    def weights_file(self) -> str:
        return PARAMETERS if self.compiled else WEIGHTS

    @property
    def kv_dtype(self) -> KvDtype:
        return next((spec.dtype for spec in self.state if isinstance(spec, KvState)), "float32")
