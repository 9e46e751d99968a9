"""What `edgellm.load` returns."""

from collections import abc
from functools import cached_property, partial
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from edgellm import system
from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import PROJECTIONS, TOKENIZER
from edgellm.devices import host
from edgellm.errors import EdgellmError, notice, whole_number
from edgellm.runtime.backends.libraries import wheel_conflict
from edgellm.runtime.encoders.tasks import Encoder, wrong_task
from edgellm.runtime.engine import Engine, open_engine
from edgellm.runtime.generation import Generation
from edgellm.runtime.sampling import beams
from edgellm.runtime.sampling.constraints import Constraint, Vocabulary
from edgellm.runtime.sampling.params import SamplingKeywords
from edgellm.runtime.sampling.request import make_request
from edgellm.runtime.sampling.selector import Token, TokenSelector
from edgellm.runtime.scheduling.drafts import Drafter, DraftModel, Lookup
from edgellm.runtime.scheduling.job import Job
from edgellm.runtime.scheduling.scheduler import Scheduler
from edgellm.runtime.sequence import Sequence
from edgellm.runtime.slots import Slots
from edgellm.runtime.text.chats import ChatTokenizer
from edgellm.runtime.text.detokenizer import Detokenizer
from edgellm.runtime.text.messages import Message
from edgellm.runtime.text.tokenizer import TextTokenizer, checked_ids, required

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it only from Python 3.11

DEFAULT_SLOTS = 8
MAX_SLOTS = 64
_MAX_DEFAULT_CACHE = 1 << 30


class Model:
    """A loaded bundle. Threads may share it, and their replies are then batched."""

    def __init__(
        self,
        bundle: Bundle,
        provider: str = "auto",
        threads: int | None = None,
        draft: Bundle | None = None,
        slots: int | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.bundle = bundle
        self.manifest = manifest = bundle.manifest
        if conflict := wheel_conflict():
            notice(conflict)
        self.engine = open_engine(bundle, provider, threads, shares_cores=draft is not None)
        # Read now, since an export may replace the folder.
        files = bundle.text_files()
        self._text = self._chats = None
        if TOKENIZER in files:
            self._text = TextTokenizer(files[TOKENIZER], manifest.context)
            self._chats = ChatTokenizer(self._text, files, manifest.special_tokens)
        encoder = Encoder(manifest, self._text, files.get(PROJECTIONS), self.engine.encode)
        self.encoder = encoder
        # Each refuses a model for another task, and names the call to use.
        self.encode = encoder.encode
        self.head = encoder.head
        self.embed = encoder.embed
        self.embed_counted = encoder.embed_counted
        self.rerank = encoder.rerank
        self.rerank_counted = encoder.rerank_counted
        self.classify = encoder.classify
        self.answer = encoder.answer
        self.fill = encoder.fill
        if draft and manifest.compiled:
            raise EdgellmError("An MLIR bundle takes no draft model. Leave out --draft.")
        self._draft = self._open_draft(draft, provider) if draft else None
        if cache_bytes is None:
            cache_bytes = min(_MAX_DEFAULT_CACHE, host.available_memory() // 8)
        self.scheduler = Scheduler(
            self.engine,
            whole_number("slots", DEFAULT_SLOTS if slots is None else slots, 1, MAX_SLOTS),
            whole_number("cache_bytes", cache_bytes, 0) * manifest.reusable_state,
        )
        system.release_freed_memory()  # parsing a large tokenizer leaves some 200 MB

    def _open_draft(self, draft: Bundle, provider: str) -> Engine:
        if {self.manifest.task, draft.manifest.task} != {"text-generation"}:
            raise EdgellmError("A draft and its model must both be decoders that generate text.")
        if not self.text.has_tokens_of(draft.read(TOKENIZER)):
            raise EdgellmError(
                f"The draft {draft.folder} has another tokenizer. Choose a smaller model of the "
                "same series."
            )
        return open_engine(draft, provider, self.engine.threads, shares_cores=True)

    @property
    def text(self) -> TextTokenizer:
        return required(self._text)

    @property
    def chats(self) -> ChatTokenizer:
        return required(self._chats)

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

    def generate(self, prompt: str, **options: "Unpack[SamplingKeywords]") -> Generation:
        """Continue `prompt`, or with an encoder-decoder, answer it.

        An option that is left out takes the checkpoint's default, if it has one.
        """
        self._check_generates()
        if not isinstance(prompt, str):
            raise EdgellmError("The prompt must be a string. Use `chat` for messages.")
        self.text.check_fits(prompt)
        ids = self.text.encode(prompt)
        continued = ids if self.manifest.task == "text-generation" else ()
        return self._generate(ids, Detokenizer(self.text.decode, continued), options)

    def chat(
        self,
        messages: abc.Iterable[Message],
        tools: abc.Sequence[Message] | None = None,
        **options: "Unpack[SamplingKeywords]",
    ) -> Generation:
        """Generate the assistant's next message, with the options of `generate`.

        `tools` go to the chat template, or into the system message if it has no place for them.
        """
        self._check_generates()
        ids = self.chats.encode(messages, tools)
        return self._generate(ids, Detokenizer(self.text.decode), options)

    def _check_generates(self) -> None:
        if self.manifest.encoding:
            raise wrong_task(self.manifest, "write text")

    def _checked(self, ids: ArrayLike) -> list[int]:
        return checked_ids(ids, self.manifest.vocab_size, self.manifest.context)

    def _generate(
        self, ids: list[int], detokenizer: Detokenizer, options: SamplingKeywords
    ) -> Generation:
        if not ids:
            raise EdgellmError("The prompt is empty. Give the model some text to continue.")
        request = make_request(self.manifest, self._checked(ids), options)
        params = request.params
        constraint = None
        for kind in params.constraints:  # there is at most one
            constraint = Constraint(self.vocabulary, kind, getattr(params, kind))
        job = Job(TokenSelector(request, constraint), self._drafter() if params.speculate else None)
        has_encoder = self.manifest.task == "text2text"
        if params.num_beams == 1 and not has_encoder:
            return Generation(request, partial(self.scheduler.tokens, job), detokenizer, job)

        # A step cross-attends to only one source, and beam search needs a slot for each beam.
        def alone(on_step: abc.Callable[[int], object]) -> abc.Generator[Token, None, None]:
            source = self.engine.read_source(request.input_ids) if has_encoder else None
            if params.num_beams > 1:
                return beams.search(Slots(self.engine, params.num_beams, source), request, on_step)
            return Scheduler(self.engine, 1, 0, source).tokens(job, on_step)

        return Generation(request, alone, detokenizer)

    def _drafter(self) -> Drafter | None:
        # In IREE, a step of two tokens dequantizes every matrix, which costs more than drafts save.
        if self.manifest.compiled or not self.manifest.reusable_state:
            return None
        return DraftModel(self._draft, self.manifest.vocab_size) if self._draft else Lookup()
