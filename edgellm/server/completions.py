"""Completions of raw prompts."""

from collections.abc import Iterator
from itertools import product

from edgellm.errors import EdgellmError
from edgellm.runtime.generation import Generation
from edgellm.runtime.model import Model
from edgellm.runtime.sampling.selector import Token
from edgellm.server.admission import Cancelled
from edgellm.server.errors import Json
from edgellm.server.responses import Chunks, Usage, in_chunks, options_of
from edgellm.server.schemas import MAX_CHOICES, Completion


def complete(model: Model, body: Completion, cancelled: Cancelled) -> Chunks:
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(prompts) * body.n > MAX_CHOICES:
        raise EdgellmError(f"A request may ask for {MAX_CHOICES} choices, over all its prompts.")
    usage = Usage(cancelled)

    def start(prompt: str, choice: int) -> Generation:
        options = options_of(body, choice)
        return model.generate(prompt, max_tokens=body.max_tokens, logprobs=body.logprobs, **options)

    # A bad prompt is refused before a stream begins. No reply is kept, as its ids take much memory.
    for prompt in prompts[1:]:
        start(prompt, 0)

    def parts() -> Iterator[Json]:
        for index, (prompt, choice) in enumerate(product(prompts, range(body.n))):
            reply = start(prompt, choice)
            offset = len(prompt)
            usage.counts_next_prompt = choice == 0
            for text, tokens in usage.read(reply):
                listed = None if body.logprobs is None else _listed_logprobs(model, tokens, offset)
                offset += len(text)
                yield {"index": index, "text": text, "logprobs": listed}
            yield {"index": index, "text": "", "finish_reason": reply.finish_reason}

    return in_chunks(body, parts(), usage)


def _listed_logprobs(model: Model, tokens: list[Token], offset: int) -> Json:
    text_of = model.vocabulary.text_of
    return {
        "tokens": [text_of(token.id) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {text_of(i): logprob for i, logprob in (*token.alternatives, (token.id, token.logprob))}
            for token in tokens
        ],
        "text_offset": [offset] * len(tokens),
    }
