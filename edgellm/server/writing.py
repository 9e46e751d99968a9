"""Chat completions and completions. Each is a stream of chunks, which may be joined into one."""

import secrets
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from threading import BoundedSemaphore
from typing import Any

from edgellm.errors import EdgellmError
from edgellm.runtime.choosing import Token
from edgellm.runtime.generation import Generation
from edgellm.runtime.model import Model
from edgellm.server import tools
from edgellm.server.bodies import (
    MOST_CHOICES,
    Chat,
    Completion,
    Function,
    Tool,
    Writing,
    template_messages,
)
from edgellm.server.errors import Json

Cancelled = Callable[[], bool]
Chunks = Generator[Json, None, None]

# Each of these replies has its own state and uses every core, so more at once would gain nothing.
_ALONE = BoundedSemaphore(2)
_PASSED_ON = (
    *("max_tokens", "min_tokens", "stop", "num_beams", "speculate", "regex", "grammar"),
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"),
)


@dataclass
class _Usage:
    cancelled: Cancelled
    prompts: list[Generation] = field(default_factory=list)  # one reply to each
    replies: list[Generation] = field(default_factory=list)

    def read(self, reply: Generation) -> Iterator[tuple[str, list[Token]]]:
        """Each piece of text, and the tokens since the last."""
        reply.cancelled, told = self.cancelled, 0
        self.replies.append(reply)
        while reply.runs_alone and not _ALONE.acquire(timeout=0.2):
            if self.cancelled():
                return
        try:
            for piece in reply:
                tokens, told = reply.tokens[told:], len(reply.tokens)
                yield piece, tokens
            if reply.tokens[told:]:
                yield "", reply.tokens[told:]
        finally:
            reply.close()
            if reply.runs_alone:
                _ALONE.release()

    @property
    def counts(self) -> Json:
        prompt = sum(len(reply.prompt_ids) for reply in self.prompts)
        written = sum(len(reply.tokens) for reply in self.replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(r.reused_tokens for r in self.prompts)},
        }


def _options(body: Writing, choice: int) -> Json:
    options = {name: getattr(body, name) for name in _PASSED_ON}
    options["seed"] = None if body.seed is None else (body.seed + choice) % 2**64
    if body.top_p == 0:  # OpenAI allows it, and it leaves one token
        options |= {"top_p": None, "temperature": 0}
    if (wanted := body.response_format) and wanted.type == "json_object":
        options["json_schema"] = {"type": "object"}
    elif wanted and wanted.type == "json_schema":
        if not wanted.json_schema:
            raise EdgellmError("A response_format of type json_schema needs its `json_schema`.")
        options["json_schema"] = wanted.json_schema.schema
    return options


def _answer(
    body: Writing, kind: str, parts: Iterator[Json], usage: _Usage, blank: Callable[[], Json]
) -> Chunks:
    """`parts` are chunks' choices. `blank` makes a whole choice, to add them to."""
    is_chat = kind == "chat.completion"
    head = {
        "id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12),
        "object": f"{kind}.chunk" if is_chat and body.stream else kind,
        "created": int(time.time()),
        "model": body.model,
    }
    choices: dict[int, Json] = {}
    for part in parts:
        if body.stream:
            yield head | {"choices": [{"logprobs": None, "finish_reason": None} | part]}
            continue
        if (index := part.pop("index")) not in choices:
            choices[index] = {"index": index, "logprobs": None} | blank()
        _add(choices[index], {"message" if key == "delta" else key: part[key] for key in part})
    if not body.stream or body.stream_options.include_usage:
        yield head | {"choices": list(choices.values()), "usage": usage.counts}


def _add(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and whole.get(key):
            _add(whole[key], value)
        elif whole.get(key) is None:
            whole[key] = value
        elif value:
            whole[key] += value


def complete(model: Model, body: Completion, cancelled: Cancelled) -> Chunks:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(prompts) * body.n > MOST_CHOICES:
        raise EdgellmError(f"A request may ask for {MOST_CHOICES} choices, over all its prompts.")
    replies = [
        model.generate(prompt, logprobs=body.logprobs, **_options(body, choice))
        for prompt in prompts
        for choice in range(body.n)
    ]
    usage = _Usage(cancelled, replies[:: body.n])

    def parts() -> Iterator[Json]:
        for index, reply in enumerate(replies):
            offset = len(prompts[index // body.n])
            for text, tokens in usage.read(reply):
                own = None if body.logprobs is None else _listed_logprobs(model, tokens, offset)
                offset += len(text)
                yield {"index": index, "text": text, "logprobs": own}
            yield {"index": index, "text": "", "finish_reason": reply.finish_reason}

    return _answer(body, "text_completion", parts(), usage, dict)


def _listed_logprobs(model: Model, tokens: list[Token], offset: int) -> Json:
    spelled = model.vocabulary.spelling
    return {
        "tokens": [spelled(token.id) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {spelled(other): value for other, value in (*own.alternatives, (own.id, own.logprob))}
            for own in tokens
        ],
        "text_offset": [offset] * len(tokens),
    }


def chat(model: Model, body: Chat, cancelled: Cancelled) -> Chunks:
    if body.top_logprobs is not None and not body.logprobs:
        raise EdgellmError("top_logprobs needs logprobs to be true.")
    functions, messages = _callable(body), template_messages(body.messages)
    described = [tools.described(function) for function in functions]
    uses_tools = described or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
    if uses_tools and not tools.knows_tools(model.text):
        messages, described = tools.in_plain_messages(messages, described), []
    usage = _Usage(cancelled)

    def start(choice: int, **changes: Any) -> Generation:
        options = _options(body, choice) | changes
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        reply = model.chat(messages, described or None, logprobs=logprobs, **options)
        usage.prompts = usage.prompts or [reply]
        return reply

    def parts() -> Iterator[Json]:
        for index in range(body.n):
            role = {"role": "assistant"}
            for part in _message(model, body, functions, partial(start, index), usage):
                yield part | {"index": index, "delta": role | part["delta"]}
                role = {}

    return _answer(body, "chat.completion", parts(), usage, lambda: {"message": {"content": None}})


def _callable(body: Chat) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [own for own in functions if own.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise EdgellmError("tool_choice asks for a function that `tools` does not have.")
    return [] if choice == "none" else functions


def _message(
    model: Model,
    body: Chat,
    functions: list[Function],
    start: Callable[..., Generation],
    usage: _Usage,
) -> Iterator[Json]:
    def text_part(text: str, tokens: list[Token]) -> Json:
        logprobs = {"content": [_logprobs(model, own) for own in tokens]} if body.logprobs else None
        return {"delta": {"content": text}, "logprobs": logprobs}

    calls, strict = None, {function.name for function in functions if function.strict}
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
    call_schema = partial(tools.call_schema, model, several=several)
    if strict:  # refused now, and not halfway through a stream
        call_schema([function for function in functions if function.strict])
    if not functions or body.tool_choice == "auto":
        either = {}
        if functions and (answer := _options(body, 0).get("json_schema")) is not None:
            either = {
                "json_schema": {"anyOf": [answer | {"$id": "urn:answer"}, call_schema(functions)]}
            }
        reply, splitter, unsent = start(**either), tools.CallSplitter(), list[Token]()
        for piece, tokens in usage.read(reply):
            unsent += tokens
            if text := splitter.push(piece) if functions else piece:
                yield text_part(text, unsent)
                unsent = []
        calls = tools.calls_in(splitter.held, functions)
        if not calls and not (splitter.tagged and reply.finish_reason == "stop"):
            yield text_part(splitter.held, unsent) | {"finish_reason": reply.finish_reason}
            return

    # A call that is demanded, malformed or strict is written under its schema.
    if not calls or any(call["function"]["name"] in strict for call in calls):
        reply = start(json_schema=call_schema(functions), regex=None, grammar=None, stop=None)
        calls = tools.calls_in("".join(piece for piece, _ in usage.read(reply)), functions)
    if not calls:
        yield {"delta": {}, "finish_reason": "length"}
        return
    calls = calls if body.parallel_tool_calls else calls[:1]
    if body.stream:
        calls = [call | {"index": index} for index, call in enumerate(calls)]
    yield {"delta": {"tool_calls": calls}, "finish_reason": "tool_calls"}


def _logprobs(model: Model, token: Token) -> Json:
    def entry(token_id: int, logprob: float | None) -> Json:
        text, own = model.vocabulary.spelling(token_id), model.vocabulary.bytes_of(token_id)
        return {"token": text, "bytes": list(own), "logprob": logprob}

    alternatives = [entry(*pair) for pair in token.alternatives]
    return entry(token.id, token.logprob) | {"top_logprobs": alternatives}
