"""What each route takes. A field that is not here is refused by name."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from edgellm.errors import EdgellmError
from edgellm.server.errors import Json

MOST_CHOICES, MOST_TEXTS = 16, 2048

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


class Writing(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    response_format: ResponseFormat | None = None
    # Not in OpenAI's API
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    num_beams: int | None = None
    regex: str | None = None
    grammar: str | None = None
    speculate: bool = True


class Completion(Writing, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1)]
    max_tokens: int | None = 16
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


class Chat(Writing, kw_only=True):
    messages: Annotated[list[Json], Meta(min_length=1)]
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


def parsed(content: bytes, kind: type[Kind]) -> Kind:
    try:
        given = msgspec.json.decode(content.decode("utf-8-sig"), type=Json)
        # Clients send null for a field that they leave out.
        given = {name: value for name, value in given.items() if value is not None}
        return msgspec.convert(given, kind, str_keys=True)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise EdgellmError(f"The request's body is not valid: {error}.") from error


class _CalledFunction(msgspec.Struct):
    name: str
    arguments: str


class _Call(msgspec.Struct):
    id: str
    function: _CalledFunction


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


def template_messages(given: list[Json]) -> list[Json]:
    """As chat templates take them: content is one string, and a call's arguments are an object."""
    messages = []
    for number, raw in enumerate(given, 1):
        try:
            own = msgspec.convert(raw, _Message)
            calls = [_template_call(call) for call in own.tool_calls or ()]
        except (msgspec.ValidationError, RecursionError) as error:
            raise EdgellmError(f"Message {number} is not valid: {error}.") from error
        if own.content is None and own.role != "assistant":
            raise EdgellmError(f"Message {number} has no content.")
        optional = {"name": own.name, "tool_calls": calls, "tool_call_id": own.tool_call_id}
        role = "system" if own.role == "developer" else own.role
        messages.append(
            {"role": role, "content": _text_of(own.content or "", number)}
            | {name: value for name, value in optional.items() if value}
        )
    return messages


def _template_call(call: _Call) -> Json:
    arguments: Any = call.function.arguments
    with suppress(ValueError):  # an agent may show the model its own bad call
        arguments = json.loads(arguments or "{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _text_of(content: str | list[Json], number: int) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise EdgellmError(
                f"Message {number} has a part of type {part.get('type')!r}. Only text is supported."
            )
    return "\n".join(part["text"] for part in content)
