"""What `edgellm.load` returns."""

import re
from collections import abc
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

from msgspec import structs
from numpy.typing import ArrayLike

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import CHAT_TEMPLATE, CONFIG, PROJECTIONS, TOKENIZER
from edgellm.devices import host
from edgellm.errors import EdgellmError, notice, whole_number
from edgellm.runtime.backends.libraries import wheel_conflict
from edgellm.runtime.cache.slots import Slots
from edgellm.runtime.encoders.tasks import EncoderCalls, wrong_task
from edgellm.runtime.engine import Engine, open_engine
from edgellm.runtime.generation import Generation
from edgellm.runtime.sampling import beams, constraints
from edgellm.runtime.sampling.constraints import Constraint, Vocabulary
from edgellm.runtime.sampling.options import rules_for
from edgellm.runtime.sampling.selector import Extras, Token, TokenSelector
from edgellm.runtime.scheduling.drafts import Drafter, DraftModel, Lookup
from edgellm.runtime.scheduling.job import Job
from edgellm.runtime.scheduling.scheduler import Scheduler
from edgellm.runtime.sequence import Sequence
from edgellm.runtime.text.detokenizer import Detokenizer
from edgellm.runtime.text.messages import Message
from edgellm.runtime.text.tokenizer import Text, checked_ids

DEFAULT_SLOTS, MOST_SLOTS = 8, 64
_MOST_DEFAULT_CACHE = 1 << 30
# Its keys depend on the length that they were fed with, so no other feed would give the same.
_DYNAMIC_ROPE = re.compile(rb'"(rope_)?type":\s*"dynamic"')


class Model(EncoderCalls):
    """A loaded bundle. Threads may share it, and their replies then advance together."""

    def __init__(
        self,
        bundle: Bundle,
        provider: str = "auto",
        threads: int | None = None,
        draft: Bundle | None = None,
        slots: int | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.bundle, manifest = bundle, bundle.manifest
        if conflict := wheel_conflict():
            notice(conflict)
        self.engine = open_engine(bundle, provider, threads, shares_cores=draft is not None)
        # Read now, since an export may replace the folder.
        files, variables = bundle.text_files(), manifest.special_tokens
        text = Text(files, variables, manifest.context) if TOKENIZER in files else None
        super().__init__(manifest, text, files.get(PROJECTIONS), self.engine.encode)
        self.has_chat_template = CHAT_TEMPLATE in files
        if draft and manifest.compiled:
            raise EdgellmError("An MLIR bundle takes no draft model. Leave out --draft.")
        self._draft = self._open_draft(draft, provider) if draft else None
        self._repeatable = not (
            manifest.whole_feeds or _DYNAMIC_ROPE.search(bundle.read(CONFIG) or b"")
        )
        if cache_bytes is None:
            cache_bytes = min(_MOST_DEFAULT_CACHE, host.available_memory() // 8)
        self.scheduler = Scheduler(
            self.engine,
            whole_number("slots", DEFAULT_SLOTS if slots is None else slots, 1, MOST_SLOTS),
            whole_number("cache_bytes", cache_bytes, 0) * self._repeatable,
        )
        host.release_freed_memory()  # parsing a large tokenizer leaves some 200 MB

    def _open_draft(self, draft: Bundle, provider: str) -> Engine:
        if {self.manifest.task, draft.manifest.task} != {"text-generation"}:
            raise EdgellmError("A draft and its model must both be decoders that generate text.")
        if not self.text.has_tokens_of(draft.read(TOKENIZER)):
            raise EdgellmError(
                f"The draft {draft.folder} has another tokenizer. Choose a smaller model of the "
                "same series."
            )
        return open_engine(draft, provider, self.engine.threads, shares_cores=True)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        manifest = self.manifest
        return Vocabulary(self.text.definition, manifest.vocab_size, manifest.generation.stop_ids)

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

        The options `max_tokens`, `min_tokens`, `stop`, `num_beams`, `temperature`, the filters
        (`top_k`, `top_p`, `min_p`, `typical_p`, `epsilon_cutoff`, `eta_cutoff`, `top_h`) and the
        penalties (`repetition_penalty`, `frequency_penalty`, `presence_penalty`) default to the
        checkpoint's. The others are `seed`, `logprobs`, `logit_bias`, `speculate`, and one of
        `json_schema`, `regex` and `grammar`.
        """
        self._check_generates()
        if not isinstance(prompt, str):
            raise EdgellmError("The prompt must be a string. Use `chat` for messages.")
        self.text.check_fits(prompt)
        ids = self.text.encode(prompt)
        continued = ids if self.manifest.task == "text-generation" else ()
        return self._generate(ids, Detokenizer(self.text.decode, continued), **options)

    def chat(
        self,
        messages: abc.Iterable[Message],
        tools: abc.Sequence[Message] | None = None,
        **options: Any,
    ) -> Generation:
        """Write the assistant's next message, with the options of `generate`.

        `tools` go to the chat template, or into the system message if it has no place for them.
        """
        self._check_generates()
        ids = self.text.encode_chat(messages, tools)
        return self._generate(ids, Detokenizer(self.text.decode), **options)

    def _check_generates(self) -> None:
        if self.manifest.encoding:
            raise wrong_task(self.manifest, "write text")

    def _checked(self, ids: ArrayLike) -> list[int]:
        return checked_ids(ids, self.manifest.vocab_size, self.manifest.context)

    def _generate(
        self,
        ids: list[int],
        detokenizer: Detokenizer,
        *,
        seed: int | None = None,
        speculate: bool = True,
        **options: Any,
    ) -> Generation:
        if not ids:
            raise EdgellmError("The prompt is empty. Give the model some text to continue.")
        prompt, source_ids = self._checked(ids), None
        if self.manifest.task == "text2text":
            prompt, source_ids = [self.manifest.generation.decoder_start_token_id or 0], prompt
        extras = Extras(**_taken(options, [field.name for field in fields(Extras)]))
        extras.check(self.manifest.vocab_size)
        constraint = self._constraint(_taken(options, constraints.KINDS))
        counts_tokens = options.get("frequency_penalty") or options.get("presence_penalty")
        if constraint or counts_tokens or extras != Extras():
            if options.get("num_beams") not in {None, 1}:
                raise EdgellmError(
                    "Beam search takes no constraint, logprobs, logit_bias, frequency_penalty or "
                    "presence_penalty. Leave out num_beams."
                )
            options["num_beams"] = 1
        rules = rules_for(self.manifest, len(prompt), ids, **options)
        if constraint:  # the text must stay as the constraint saw it
            rules = replace(
                rules, settings=structs.replace(rules.settings, clean_up_tokenization_spaces=False)
            )
        selector = TokenSelector(prompt, rules, seed, extras, constraint)
        # In IREE, a step of two tokens unpacks every matrix, and costs more than guesses save.
        drafts = speculate and self._repeatable and not self.manifest.compiled
        width = rules.settings.num_beams
        job = Job(selector, self._drafter() if drafts else None)
        if width == 1 and not source_ids:
            return Generation(ids, partial(self.scheduler.tokens, job), detokenizer, rules, job)

        # A step has one source, and a beam search has slots of its own.
        def alone(on_step: abc.Callable[[int], object]) -> abc.Generator[Token, None, None]:
            source = self.engine.read_source(source_ids) if source_ids else None
            if width > 1:
                return beams.search(Slots(self.engine, width, source), prompt, rules, on_step)
            return Scheduler(self.engine, 1, 0, source).tokens(job, on_step)

        return Generation(ids, alone, detokenizer, rules)

    def _constraint(self, given: dict[str, Any]) -> Constraint | None:
        if len(given) > 1:
            raise EdgellmError(f"Give only one of {' and '.join(given)}.")
        return Constraint(self.vocabulary, *given.popitem()) if given else None

    def _drafter(self) -> Drafter:
        return DraftModel(self._draft, self.manifest.vocab_size) if self._draft else Lookup()


def _taken(options: dict[str, Any], names: abc.Iterable[str]) -> dict[str, Any]:
    """Remove these options, and return the ones that are set."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}
