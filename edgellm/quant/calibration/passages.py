"""The token ids that calibration runs on."""

import random
from dataclasses import dataclass
from pathlib import Path

from edgellm.bundle.manifest import TOKENIZER
from edgellm.checkpoints.source import SourceModel
from edgellm.data.files import read_documents
from edgellm.data.layouts import Document
from edgellm.data.tokens import Renderer, cut
from edgellm.errors import EdgellmError

PASSAGE_TOKENS = 256
MOST_TOKENS = 16_384
# With fewer, GPTQ would overfit the text at hand and harm all other text.
LEAST_TOKENS = 8_192
_BUILT_IN = [Path(__file__).with_name(name) for name in ("default_text.txt", "default_chats.jsonl")]


@dataclass(frozen=True)
class Passages:
    ids: list[list[int]]
    origin: str

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))


def choose_passages(source_model: SourceModel, documents: list[Document] | None) -> Passages:
    model = source_model.model
    files = source_model.text.files
    rng = random.Random(0)
    length = min(PASSAGE_TOKENS, model.context)
    if TOKENIZER not in files:
        if documents:
            raise EdgellmError("The checkpoint has no tokenizer, so it cannot read --calibration.")
        draws = (
            rng.choices(range(model.vocab_size), k=length) for _ in range(0, LEAST_TOKENS, length)
        )
        return Passages(list(draws), "random ids, as there is no tokenizer")

    renderer = Renderer(files, source_model.text.special_tokens)
    text = renderer.text
    start = text.start_ids()[: length - 1]
    # Only a decoder's text goes on past a passage.
    end = [] if model.task == "text-generation" else text.encode("")[len(start) :]

    def sample(documents: list[Document]) -> list[list[int]]:
        ids: list[int] = []
        for part in renderer.render(documents):
            if isinstance(part, str):
                ids += text.encode(f"{part}\n\n", add_special_tokens=False)
            else:
                ids += part.ids
        parts = cut([i for i in ids if i < model.vocab_size], length - len(end), start)
        return [part + end for part in rng.sample(parts, min(len(parts), MOST_TOKENS // length))]

    passages = sample(documents or [])
    # Only now, since a refusal of a built-in chat is no concern of the user's.
    renderer.report_refusals()
    if sum(map(len, passages)) >= LEAST_TOKENS:
        return Passages(passages, "your text")
    built_in = sample([document for path in _BUILT_IN for document in read_documents(path)])
    origin = "your text and the built-in one" if documents else "the built-in text"
    return Passages((passages + built_in)[: MOST_TOKENS // length], origin)
