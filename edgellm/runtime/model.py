"""What `edgellm.load` returns."""

import logging
from collections import abc
from typing import Any

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import CHAT_TEMPLATE, TOKENIZER
from edgellm.devices import host
from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.engine import open_engine
from edgellm.runtime.generation import Generation, Limits
from edgellm.runtime.libraries import wheel_conflict
from edgellm.runtime.sampling import Sampler, override
from edgellm.runtime.sequence import Sequence
from edgellm.runtime.streaming import Detokenizer
from edgellm.runtime.text import Message, Text


class Model:
    """A loaded bundle. Threads may share it; each sequence and generation has its own state."""

    def __init__(self, bundle: Bundle, provider: str = "auto", threads: int | None = None) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        if conflict := wheel_conflict():
            logging.getLogger("edgellm").warning(conflict)
        self.engine = open_engine(bundle, provider, threads)
        # Read now, since an export may replace the folder.
        tokenizer, template = bundle.read(TOKENIZER), bundle.read(CHAT_TEMPLATE)
        variables, context = self.manifest.special_tokens, self.manifest.context
        self._text = Text(tokenizer, template, variables, context) if tokenizer else None
        self.has_chat_template = template is not None
        host.release_freed_memory()  # parsing a large tokenizer leaves some 200 MB

    @property
    def text(self) -> Text:
        if self._text is None:
            raise EdgellmError(
                f"{self.bundle.folder} has no tokenizer, so it takes only token ids. Export it "
                "from a checkpoint that has tokenizer.json."
            )
        return self._text

    def start(self) -> Sequence:
        return Sequence(self.engine)

    def generate(self, prompt: str, **options: Any) -> Generation:
        """Continue `prompt`.

        The options are `max_tokens`, `stop`, `seed`, `temperature`, `top_k`, `top_p`, `min_p` and
        `repetition_penalty`. One that is left out or None takes the checkpoint's default.
        """
        if not isinstance(prompt, str):
            raise EdgellmError("The prompt must be a string. Use `chat` for messages.")
        self.text.check_fits(prompt)
        ids = self.text.encode(prompt)
        return self._generate(ids, Detokenizer(self.text.decode, ids), **options)

    def chat(self, messages: abc.Iterable[Message], **options: Any) -> Generation:
        """Write the assistant's next message. The options are those of `generate`."""
        ids = self.text.encode_chat(messages)
        return self._generate(ids, Detokenizer(self.text.decode), **options)

    def _generate(
        self,
        ids: list[int],
        detokenizer: Detokenizer,
        *,
        max_tokens: int | None = None,
        stop: Any = None,
        seed: int | None = None,
        **sampling: float | None,
    ) -> Generation:
        defaults = self.manifest.generation
        if not ids:
            raise EdgellmError("The prompt is empty. Give the model some text to continue.")
        sequence = self.start()
        sequence.check(ids)

        stops = _stop_strings(defaults.stop_strings, stop)
        limits = Limits(self._new_tokens(len(ids), max_tokens), frozenset(defaults.stop_ids), stops)
        sampler = Sampler(override(defaults.sampling, sampling), seed, ids)
        return Generation(sequence, ids, sampler, detokenizer, limits)

    def _new_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        defaults = self.manifest.generation
        # The last token is never fed, so it needs no place in the context.
        room = self.manifest.context - prompt_tokens + 1
        if max_tokens is not None:
            return min(room, whole_number("max_tokens", max_tokens, 0))
        if defaults.max_new_tokens or not defaults.max_length:
            return min(room, defaults.max_new_tokens or room)
        if prompt_tokens >= defaults.max_length:
            raise EdgellmError(
                f"The prompt has {prompt_tokens:,} tokens, and the checkpoint's default max_length "
                f"is {defaults.max_length:,}. Set max_tokens (--max-tokens) to go past it."
            )
        return min(room, defaults.max_length - prompt_tokens)


def _stop_strings(defaults: tuple[str, ...], given: Any) -> tuple[str, ...]:
    if given is None:
        given = ()
    elif isinstance(given, str) or not isinstance(given, abc.Iterable):
        given = (given,)
    stops = (*defaults, *given)
    if not all(text and isinstance(text, str) for text in stops):
        raise EdgellmError("Each stop string must be a string that is not empty.")
    return stops
