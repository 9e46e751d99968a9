"""What `edgellm.load` returns."""

import logging
from collections import abc
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import CHAT_TEMPLATE, PROJECTIONS, TOKENIZER
from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.runtime import beams
from edgellm.runtime.encoders.tasks import EncoderCalls, wrong_task
from edgellm.runtime.engine import open_engine
from edgellm.runtime.generation import Generation, Tokens
from edgellm.runtime.libraries import wheel_conflict
from edgellm.runtime.options import rules_for
from edgellm.runtime.rules import Rules
from edgellm.runtime.sampling import Sampler
from edgellm.runtime.sequence import Sequence
from edgellm.runtime.slots import OnStep, Slots
from edgellm.runtime.streaming import Detokenizer
from edgellm.runtime.text import Message, Text, checked_ids


class Model(EncoderCalls):
    """A loaded bundle. Threads may share it; each sequence and generation has its own state."""

    def __init__(self, bundle: Bundle, provider: str = "auto", threads: int | None = None) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        if conflict := wheel_conflict():
            logging.getLogger("edgellm").warning(conflict)
        self.engine = open_engine(bundle, provider, threads)
        # Read now, since an export may replace the folder.
        tokenizer, template = bundle.read(TOKENIZER), bundle.read(CHAT_TEMPLATE)
        variables, context = manifest.special_tokens, manifest.context
        text = Text(tokenizer, template, variables, context) if tokenizer else None
        super().__init__(manifest, text, bundle.read(PROJECTIONS), self.engine.encode)
        self.has_chat_template = template is not None
        host.release_freed_memory()  # parsing a large tokenizer leaves some 200 MB

    def start(self, source_ids: ArrayLike | None = None) -> Sequence:
        """An encoder-decoder takes its source here. Its decoder's start token is yours to feed."""
        self._check_generates()
        if (source_ids is None) == (self.manifest.task == "text2text"):
            needed = "takes no" if source_ids is not None else "needs its source's"
            raise EdgellmError(f"This model is for {self.manifest.task}, so `start` {needed} ids.")
        source = None if source_ids is None else self.engine.read_source(self._checked(source_ids))
        return Sequence(self.engine, source)

    def generate(self, prompt: str, **options: Any) -> Generation:
        """Continue `prompt`, or with an encoder-decoder, answer it.

        The options are `max_tokens`, `min_tokens`, `stop`, `seed`, `temperature`, `top_k`, `top_p`,
        `min_p`, `repetition_penalty` and `num_beams`. One that is left out or None takes the
        checkpoint's default.
        """
        self._check_generates()
        if not isinstance(prompt, str):
            raise EdgellmError("The prompt must be a string. Use `chat` for messages.")
        self.text.check_fits(prompt)
        ids = self.text.encode(prompt)
        continued = ids if self.manifest.task == "text-generation" else ()
        return self._generate(ids, Detokenizer(self.text.decode, continued), **options)

    def chat(self, messages: abc.Iterable[Message], **options: Any) -> Generation:
        """Write the assistant's next message. The options are those of `generate`."""
        self._check_generates()
        ids = self.text.encode_chat(messages)
        return self._generate(ids, Detokenizer(self.text.decode), **options)

    def _check_generates(self) -> None:
        if self.manifest.encoding:
            raise wrong_task(self.manifest, "write text")

    def _checked(self, ids: ArrayLike) -> list[int]:
        return checked_ids(ids, self.manifest.vocab_size, self.manifest.context).tolist()

    def _generate(
        self, ids: list[int], detokenizer: Detokenizer, *, seed: int | None = None, **options: Any
    ) -> Generation:
        if not ids:
            raise EdgellmError("The prompt is empty. Give the model some text to continue.")
        prompt, source = self._checked(ids), None
        if self.manifest.task == "text2text":
            prompt, source = [self.manifest.generation.decoder_start_token_id or 0], prompt
        rules = rules_for(self.manifest, len(prompt), **options)
        sampler = Sampler(rules.settings.sampling, seed, prompt)
        slots = Slots(
            self.engine,
            rules.settings.num_beams,
            self.engine.read_source(source) if source else None,
        )
        slots.make_room(0, 0, len(prompt))
        tokens: Tokens = partial(_sampled, slots, prompt, rules, sampler)
        if rules.settings.num_beams > 1:
            tokens = partial(beams.search, slots, prompt, rules)
        return Generation(ids, tokens, detokenizer, rules)


def _sampled(
    slots: Slots, prompt: list[int], rules: Rules, sampler: Sampler, on_step: OnStep
) -> abc.Generator[int, None, None]:
    ids, logits = list(prompt), slots.feed(0, 0, prompt, on_step)
    while True:
        ids.append(sampler.sample(rules.applied(ids, logits)))
        yield ids[-1]
        slots.make_room(0, len(ids) - 1, len(ids))
        logits = slots.feed(0, len(ids) - 1, ids[-1:])
