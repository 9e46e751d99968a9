"""Chat completions, with tool calls."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import asdict

from edgellm.errors import EdgellmError
from edgellm.runtime.generation import Generation
from edgellm.runtime.model import Model
from edgellm.runtime.sampling.selector import Token
from edgellm.runtime.text.messages import checked_messages
from edgellm.runtime.text.tool_calls import CallSplitter, parse_calls
from edgellm.runtime.text.tool_prompt import tool_definition
from edgellm.server import tools
from edgellm.server.admission import Cancelled
from edgellm.server.errors import Json
from edgellm.server.responses import Chunks, Usage, in_chunks, options_of
from edgellm.server.schemas import Chat, Function, Tool


def chat(model: Model, body: Chat, cancelled: Cancelled) -> Chunks:
    if body.top_logprobs is not None and not body.logprobs:
        raise EdgellmError("top_logprobs needs logprobs to be true.")
    functions = _allowed_functions(body)
    offered = [tool_definition(f.name, f.description, f.parameters) for f in functions]
    given = (asdict(m) | {"role": m.role.replace("developer", "system")} for m in body.messages)
    messages, definitions = model.chats.with_json_calls(checked_messages(given), offered)
    usage = Usage(cancelled)

    def start(choice: int, **changes: Any) -> Generation:
        options = options_of(body, choice) | changes
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return model.chat(messages, definitions, logprobs=logprobs, **options)

    def parts() -> Iterator[Json]:
        for index in range(body.n):
            role = {"role": "assistant"}
            for part in _message(model, body, functions, partial(start, index), usage):
                yield part | {"index": index, "delta": role | part["delta"]}
                role = {}

    return in_chunks(body, parts(), usage)


def _allowed_functions(body: Chat) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    choice = body.tool_choice
    if isinstance(choice, Tool):
        functions = [f for f in functions if f.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise EdgellmError("tool_choice asks for a function that `tools` does not have.")
    return [] if choice == "none" else functions


def _message(
    model: Model,
    body: Chat,
    functions: list[Function],
    start: Callable[..., Generation],
    usage: Usage,
) -> Iterator[Json]:
    def text_part(text: str, tokens: list[Token]) -> Json:
        logprobs = {"content": [_logprobs(model, t) for t in tokens]} if body.logprobs else None
        return {"delta": {"content": text}, "logprobs": logprobs}

    calls = None
    names = [function.name for function in functions]
    strict = {function.name for function in functions if function.strict}
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    call_schema = partial(tools.call_schema, model, several=several)
    if strict:  # refused now, and not halfway through a stream
        call_schema([function for function in functions if function.strict])
    if not functions or body.tool_choice == "auto":
        schema = options_of(body, 0).get("json_schema")
        if functions and schema is not None:
            schema = {"anyOf": [schema | {"$id": "urn:answer"}, call_schema(functions)]}
        reply = start(json_schema=schema)
        splitter = CallSplitter()
        unsent: list[Token] = []
        for piece, tokens in usage.read(reply):
            unsent += tokens
            if text := splitter.push(piece) if functions else piece:
                yield text_part(text, unsent)
                unsent = []
        calls = parse_calls(splitter.held, names)
        if not calls and not (splitter.tagged and reply.finish_reason == "stop"):
            yield text_part(splitter.held, unsent) | {"finish_reason": reply.finish_reason}
            return

    # A call that is required, malformed or strict is generated under its schema.
    if not calls or any(call["function"]["name"] in strict for call in calls):
        reply = start(json_schema=call_schema(functions), regex=None, grammar=None, stop=None)
        calls = parse_calls("".join(piece for piece, _ in usage.read(reply)), names)
    if not calls:
        yield {"delta": {}, "finish_reason": "length"}
        return
    calls = calls if body.parallel_tool_calls else calls[:1]
    if body.stream:
        calls = [call | {"index": index} for index, call in enumerate(calls)]
    yield {"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}


def _logprobs(model: Model, token: Token) -> Json:
    def entry(token_id: int, logprob: float | None) -> Json:
        text, encoded = model.vocabulary.text_of(token_id), model.vocabulary.bytes_of(token_id)
        return {"token": text, "bytes": list(encoded), "logprob": logprob}

    alternatives = [entry(*pair) for pair in token.alternatives]
    return entry(token.id, token.logprob) | {"top_logprobs": alternatives}
