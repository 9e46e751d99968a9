"""`edgellm.json`, which says what a bundle holds and how to run it."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.generation import GenerationDefaults
from edgellm.bundle.records import Count, Record, Size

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
Format = Literal["fp32", "fp16", "int8", "int5", "int4"]  # of one tensor
Method = Literal["gptq", "rtn"]
Provider = Literal["cpu", "cuda", "webgpu"]
Target = Provider | Literal["optimum", "iree"]  # what reads the weights
Dialect = Literal["linalg", "torch"]
Activations = Literal["fp32", "fp16"]
KvPrecision = Literal["fp32", "fp16", "int8"]
KvDtype = Literal["float32", "float16", "int8"]

FLOATS = {"fp32": "float32", "fp16": "float16"}
BITS = {"int8": 8, "int5": 5, "int4": 4}
KV_DTYPES: dict[KvPrecision, KvDtype] = {"fp32": "float32", "fp16": "float16", "int8": "int8"}
BLOCK = 32  # values that share a scale, in integer weights and in an int8 cache
TILE_ROWS = 16  # rows of an integer weight that are stored together
STEP_TOKENS = 256
_RESIDUAL = "residual."
STEP_INPUTS = ("ids", "slots", "positions", "lengths", "wanted", "starts", "spans", "types")
HIDDEN = "hidden"  # an encoder's second output
# A module's entry points: for any count of tokens, for one, and for an encoder.
STEP, DECODE, ENCODE = "step", "decode", "encode"
SEEN = "seen"  # a module's input: the sequence's positions so far
PARAMETER_SCOPE = "model"
ARCHITECTURE = r"^(x86-64-v[23]|aarch64|sm_\d{2,3}|vulkan)$"


def residual_name(layers: int) -> str:
    """The graph's name for the residual stream after this many layers."""
    return f"{_RESIDUAL}{layers}"


def is_residual_name(name: str | None) -> bool:
    return str(name).startswith(_RESIDUAL)


def rows_input(table: str, key: str) -> str:
    """The graph's name for a host table's rows, at the indices in one of the step's inputs."""
    return f"{table}.rows" if key == "ids" else f"{table}.rows_at_{key}"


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
    layout: Literal["rows", "tiles"]
    offset: Count
    scales_offset: Count | None = None


class KvState(Record, frozen=True, tag="kv", tag_field="kind"):
    """Keys or values of one layer. With a window it is a ring; without, it grows."""

    name: str
    dtype: KvDtype
    heads: Size
    head_size: Size
    window: Size | None
    stride: Size = 1  # tokens to a cell, in a compressed cache

    def shape(self, cells: int) -> tuple[int, ...]:
        return self.heads, cells, self.cell_size

    def cells(self, tokens: int, step_tokens: int) -> int:
        """Cells in use after `tokens` tokens, fed at most `step_tokens` at a time."""
        # A step writes before it reads, so a ring also holds all of the step but its first token.
        cells = -(-tokens // self.stride)
        return min(cells, self.window + step_tokens - 1) if self.window else cells

    @property
    def cell_size(self) -> int:
        """Values for one head of one token. In int8, each block adds its exponent."""
        return self.head_size + (-(-self.head_size // BLOCK) if self.dtype == "int8" else 0)


class RecurrentState(Record, frozen=True, tag="recurrent", tag_field="kind"):
    """A tensor of fixed size, which every token rewrites."""

    name: str
    sizes: Annotated[tuple[Size, ...], Meta(min_length=1, max_length=4)]
    dtype: Literal["float32"] = "float32"

    def shape(self, cells: int) -> tuple[int, ...]:
        return self.sizes

    def cells(self, tokens: int, step_tokens: int) -> int:
        return min(tokens, 1)


StateSpec = KvState | RecurrentState


def state_bytes(state: Iterable[StateSpec], tokens: int, step_tokens: int) -> int:
    """What one sequence of this length keeps."""
    return sum(
        math.prod(spec.shape(cells)) * {"float32": 4, "float16": 2, "int8": 1}[spec.dtype]
        for spec in state
        if (cells := spec.cells(tokens, step_tokens))
    )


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
    coarse_activations: bool = False  # whether our kernels give INT8 weights 8 bits, and not 16
    required_bytes: Count = 0  # of weights, below which it cannot run without thrashing
    min_onnxruntime: tuple[int, int] | None
    compiled: Compiled | None = None
    vocab_size: Size
    context: Size
    step_tokens: Size  # the most tokens in one run of the graph
    mixed_steps: bool  # whether one run may hold prefill and decode of several sequences
    optional_logits: bool = False  # whether our kernels can run a step that wants none
    whole_feeds: bool = False  # whether a token's result depends on the others that are fed with it
    scratch_per_token: Count = 0  # in bytes, for such a feed
    generation: GenerationDefaults
    encoding: Encoding | None = None
    special_tokens: dict[str, str]  # variables of the chat template
    ops: tuple[str, ...]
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
