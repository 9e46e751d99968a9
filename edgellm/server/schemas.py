"""What each route takes. A field that is not here or in `SamplingParams` is refused by name."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from edgellm.errors import EdgellmError
from edgellm.runtime.sampling.params import checked_options
from edgellm.server.errors import Json, Refusal

MAX_CHOICES, MOST_TEXTS, MOST_MESSAGES = 16, 2048, 4096
MOST_VALUES, MOST_DEPTH = 1 << 18, 128
_VALUE_BYTES = 200  # a small dict, with its key
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_NESTING = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")

Texts = Annotated[list[str], Meta(min_length=1, max_length=MOST_TEXTS)]
Stop = Annotated[str, Meta(max_length=256)]


class Part(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Body(Part, kw_only=True):
    model: str
    user: str | None = None


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Schema(Part):
    schema: Json
    name: str = ""
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class GenerationBody(Body, kw_only=True):
    """Beside `options`, it lists only the fields that OpenAI's API reads differently."""

    options: Json  # all the body's other fields, checked as `SamplingParams`
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    top_p: float | None = None  # may be 0
    seed: int | None = None  # may be negative
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    response_format: ResponseFormat | None = None
    json_schema: None = None  # it belongs in `response_format`


class Completion(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1)]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Function(Part):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class Message(msgspec.Struct):
    """The fields that reach the template. Clients send others back, which are left out."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Chat(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    # These change no reply.
    store: Literal[False] = False
    metadata: Json | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class Embeddings(Body, kw_only=True):
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False


class Rerank(Body, kw_only=True):
    query: str
    documents: Texts
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False


Kind = TypeVar("Kind", bound=Body)


def parsed_size(content: bytes | bytearray) -> int:
    """About the most memory that a body takes as Python objects. One past the limits is refused."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = punctuation == ord('"')
    structure = punctuation[~(np.logical_xor.accumulate(quotes) | quotes)].tobytes()
    values = len(structure) - structure.count(b"]") - structure.count(b"}")
    if values > MOST_VALUES:
        raise Refusal(413, f"A request's body may have {MOST_VALUES:,} JSON values.")
    steps = np.frombuffer(structure.translate(_NESTING), np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MOST_DEPTH:
        raise EdgellmError(
            f"The request's body is not valid: it may nest {MOST_DEPTH} levels deep."
        )
    # One emoji makes every character of its string take four bytes.
    return 4 * len(content) + _VALUE_BYTES * values


def parsed(content: bytes | bytearray, kind: type[Kind]) -> Kind:
    try:
        given = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=Json)
        # Clients send null for a field that they leave out.
        given = {name: value for name, value in given.items() if value is not None}
        if issubclass(kind, GenerationBody):
            fields = set(kind.__struct_fields__) - {"options"}
            options = {name: given.pop(name) for name in list(given) if name not in fields}
            given["options"] = checked_options(options)
        return msgspec.convert(given, kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise EdgellmError(f"The request's body is not valid: {error}.") from error
