"""What chats and completions share. Each is a stream of chunks, which may be joined into one."""

import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass

from edgellm.errors import EdgellmError
from edgellm.runtime.generation import Generation
from edgellm.runtime.sampling.selector import Token
from edgellm.server.admission import Cancelled, FairSemaphore
from edgellm.server.errors import Json
from edgellm.server.schemas import Chat, GenerationBody

Chunks = Generator[Json, None, None]

# Each of these replies has its own state and uses every core, so more at once would gain nothing.
_ALONE = FairSemaphore(2)


@dataclass
class Usage:
    cancelled: Cancelled
    counts_next_prompt: bool = True  # a prompt counts once, however many replies it gets
    _prompt_tokens: int = 0
    _cached_tokens: int = 0
    _completion_tokens: int = 0

    def read(self, reply: Generation) -> Iterator[tuple[str, list[Token]]]:
        """Each piece of text, and the tokens since the last."""
        reply.cancelled, sent = self.cancelled, 0
        with _ALONE.held(self.cancelled) if reply.runs_alone else nullcontext(), closing(reply):
            for piece in reply:
                tokens, sent = reply.tokens[sent:], len(reply.tokens)
                yield piece, tokens
            if reply.tokens[sent:]:
                yield "", reply.tokens[sent:]
        self._completion_tokens += len(reply.tokens)
        if self.counts_next_prompt:
            self.counts_next_prompt = False
            self._prompt_tokens += len(reply.prompt_ids)
            self._cached_tokens += reply.reused_tokens

    @property
    def counts(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def options_of(body: GenerationBody, choice: int) -> Json:
    options = body.options | {"stop": body.stop, "top_p": body.top_p}
    options["seed"] = None if body.seed is None else (body.seed + choice) % 2**64
    if body.top_p == 0:  # OpenAI allows it, and it leaves one token
        options |= {"top_p": None, "temperature": 0}
    if (form := body.response_format) and form.type == "json_object":
        options["json_schema"] = {"type": "object"}
    elif form and form.type == "json_schema":
        if not form.json_schema:
            raise EdgellmError("A response_format of type json_schema needs its `json_schema`.")
        options["json_schema"] = form.json_schema.schema
    return options


def in_chunks(body: GenerationBody, parts: Iterator[Json], usage: Usage) -> Chunks:
    """`parts` are the chunks' choices. Without streaming, they are merged into whole ones."""
    is_chat = isinstance(body, Chat)
    head = {
        "id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12),
        "object": "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion",
        "created": int(time.time()),
        "model": body.model,
    }
    choices: dict[int, Json] = {}
    for part in parts:
        if body.stream:
            yield head | {"choices": [{"logprobs": None, "finish_reason": None} | part]}
            continue
        if (index := part.pop("index")) not in choices:
            message = {"message": {"content": None}} if is_chat else {}
            choices[index] = {"index": index, "logprobs": None} | message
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
