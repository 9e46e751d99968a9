"""An encoder's calls."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Encoding as Tokens

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.manifest import Manifest
from edgellm.errors import EdgellmError
from edgellm.runtime.encoders.batches import Floats, Item, Run, run_items
from edgellm.runtime.encoders.pooling import FUNCTIONS, finished, pooled
from edgellm.runtime.encoders.spans import Answer, Entity, best_answer, entities
from edgellm.runtime.encoders.tokenizing import EncoderTokenizer
from edgellm.runtime.text import Text, checked_ids

_GUESSES = 5
Input = str | tuple[str, str]

_CALLS = {
    "text-generation": "`generate` or `edgellm run`",
    "text2text": "`generate` or `edgellm run`",
    "embedding": "`embed`",
    "sequence-classification": "`classify` or `rerank`",
    "token-classification": "`classify`",
    "question-answering": "`answer` or `edgellm classify --question`",
    "fill-mask": "`fill`, `embed` or `edgellm classify`",
}


def wrong_task(manifest: Manifest, action: str) -> EdgellmError:
    task = manifest.task
    return EdgellmError(f"This model is for {task}, so it cannot {action}. Use {_CALLS[task]}.")


@dataclass(frozen=True)
class Label:
    label: str
    score: float


class EncoderCalls:
    """A text past the model's length is refused, unless `truncate` allows it to be cut."""

    def __init__(
        self, manifest: Manifest, text: Text | None, projections: bytes | None, run: Run
    ) -> None:
        self.manifest, self._text, self._run = manifest, text, run
        self._projections = dict(np.load(io.BytesIO(projections))) if projections else {}

    @property
    def text(self) -> Text:
        if self._text is None:
            raise EdgellmError(
                "This bundle has no tokenizer, so it takes only token ids. Export it from a "
                "checkpoint that has tokenizer.json."
            )
        return self._text

    @cached_property
    def tokenizer(self) -> EncoderTokenizer:
        return EncoderTokenizer(self.text)

    def _encoding(self, action: str, *tasks: str) -> Encoding:
        if not self.manifest.encoding or (tasks and self.manifest.task not in tasks):
            raise wrong_task(self.manifest, action)
        return self.manifest.encoding

    def encode(self, ids: ArrayLike, types: ArrayLike | None = None) -> Floats:
        """The last hidden state, [len(ids), hidden]."""
        return self._one(self._item(ids, types))[1]

    def head(self, ids: ArrayLike, types: ArrayLike | None = None) -> Floats:
        """The head's outputs for every token. A whole text's are the first token's."""
        item = self._item(ids, types)
        return self._one(replace(item, wanted=range(len(item.ids))))[0]

    def embed(
        self, texts: Iterable[str], *, prompt_name: str | None = None, truncate: bool = False
    ) -> Floats:
        """[len(texts), size]. `prompt_name` is one of the checkpoint's, such as "query"."""
        encoding = self._encoding("embed")
        name, pooling = prompt_name or encoding.default_prompt, encoding.pooling
        if name and name not in encoding.prompts:
            known = ", ".join(encoding.prompts) or "none"
            raise EdgellmError(f"This model has no prompt called {name!r}. It has {known}.")
        prompt = encoding.prompts[name] if name else ""
        own = self._tokenized([prompt], False)[0] if prompt else None
        skipped = len(own.ids) - own.special_tokens_mask[-1] if own else 0
        tokens = self._tokenized([prompt + text for text in _strings(texts)], truncate)
        one = encoding.output_size if pooling.modes == ("head",) else encoding.hidden_size
        vectors = np.empty((len(tokens), one * len(pooling.modes)), np.float32)
        for index, head, hidden in run_items(
            self._run, encoding, [self._item_of(t) for t in tokens]
        ):
            vectors[index] = pooled(pooling, head, hidden, skipped)
        return finished(pooling, self._projections, vectors)

    def rerank(self, query: str, passages: Iterable[str], *, truncate: bool = False) -> Floats:
        """A score for each passage, the higher the better."""
        encoding = self._encoding("rerank", "sequence-classification")
        if encoding.output_size > 2:
            raise EdgellmError(
                f"This model has {encoding.output_size} labels, and a reranker has one or two. "
                "Use `classify`."
            )
        prompt = encoding.prompts.get(encoding.default_prompt or "", "")
        query = prompt + _strings([query])[0]
        pairs = [(query, passage) for passage in _strings(passages)]
        self._tokenized(pairs[:1], truncate)  # a query that is too long is read only once
        return self.scores(pairs, truncate)[:, -1]

    def classify(
        self, texts: Iterable[Input], *, truncate: bool = False
    ) -> list[list[Label]] | list[list[Entity]]:
        """For each text or pair, its labels, likeliest first; or for token labels, its entities."""
        encoding = self._encoding("classify", "sequence-classification", "token-classification")
        if self.manifest.task == "sequence-classification":
            rows = self.scores(_strings(texts, pairs=True), truncate)
            return [_ranked(encoding.labels, row) for row in rows]
        texts = _strings(texts)
        tokens = self._tokenized(texts, truncate)
        logits = self._outputs([self._item_of(own, range(len(own.ids))) for own in tokens])
        return [entities(*own, encoding.labels) for own in zip(texts, tokens, logits, strict=True)]

    def answer(self, question: str, context: str) -> Answer:
        """The stretch of `context` that best answers. A long one is read in windows."""
        encoding = self._encoding("answer", "question-answering")
        _strings([question, context])
        windows = self.tokenizer.windows(
            question, context, min(encoding.longest_text, self.manifest.context)
        )
        logits = self._outputs([self._item_of(own, range(len(own.ids))) for own in windows])
        found = [best_answer(context, *own) for own in zip(windows, logits, strict=True)]
        if not any(found):
            raise EdgellmError("The context is empty. Give some text to find the answer in.")
        return max(filter(None, found), key=lambda answer: answer.score)

    def fill(self, texts: Iterable[str], *, truncate: bool = False) -> list[list[list[Label]]]:
        """For each text, and each mask token in it, the likeliest words."""
        self._encoding("fill in masks", "fill-mask")
        mask, items = self.manifest.special_tokens.get("mask_token", "[MASK]"), []
        for number, own in enumerate(self._tokenized(_strings(texts), truncate), 1):
            places = [
                at for at, token in enumerate(own.ids) if self.text.special.get(token) == mask
            ]
            if not places:
                raise EdgellmError(f"Text {number} has no {mask}. Put one where a word is missing.")
            items.append(self._item_of(own, places))
        return [[self._guesses(row) for row in rows] for rows in self._outputs(items)]

    def scores(self, texts: Sequence[Input], truncate: bool = False) -> Floats:
        """[len(texts), labels], in the order of the labels."""
        encoding = self._encoding("classify", "sequence-classification")
        rows = self._outputs([self._item_of(own) for own in self._tokenized(texts, truncate)])
        logits = np.concatenate([np.empty((0, encoding.output_size), np.float32), *rows])
        return FUNCTIONS[encoding.scores](logits)

    def _guesses(self, logits: Floats) -> list[Label]:
        chances, best = FUNCTIONS["softmax"](logits), np.argsort(-logits)[:_GUESSES].tolist()
        return [Label(self.text.decode([token]).strip(), float(chances[token])) for token in best]

    def _outputs(self, items: list[Item]) -> list[Floats]:
        found = {i: head for i, head, _ in run_items(self._run, self._encoding("encode"), items)}
        return [found[index] for index in range(len(items))]

    def _one(self, item: Item) -> tuple[Floats, Floats]:
        return next(run_items(self._run, self._encoding("encode"), [item]))[1:]

    def _item_of(self, tokens: Tokens, wanted: Sequence[int] = (0,)) -> Item:
        typed = self._encoding("encode").typed_pairs
        return Item(tokens.ids, tokens.type_ids if typed else [0] * len(tokens.ids), wanted)

    def _item(self, ids: ArrayLike, types: ArrayLike | None) -> Item:
        encoding, manifest = self._encoding("encode"), self.manifest
        tokens = checked_ids(ids, manifest.vocab_size, manifest.context)
        kinds = np.zeros(len(tokens), int) if types is None else np.asarray(types)
        if kinds.shape != (len(tokens),) or not np.isin(kinds, range(encoding.types or 1)).all():
            raise EdgellmError(
                f"Give a type for each token, from 0 to {(encoding.types or 1) - 1}."
            )
        return Item(tokens, kinds.tolist())

    def _tokenized(self, texts: Sequence[Input], truncate: bool) -> list[Tokens]:
        encoding = self._encoding("encode")
        longest = min(encoding.longest_text, self.manifest.context)
        tokens = self.tokenizer.encode_all(
            texts, longest if truncate else None, encoding.lower_case
        )
        for number, own in enumerate(tokens, 1):
            if len(own) > longest:
                raise EdgellmError(
                    f"Text {number} has {len(own):,} tokens, and this model takes {longest:,}. "
                    "Split it, or allow it to be cut with --truncate (truncate=True)."
                )
            if not len(own):
                raise EdgellmError(f"Text {number} has no tokens. Give some text.")
        return tokens


def _ranked(labels: tuple[str, ...], scores: Floats) -> list[Label]:
    return sorted(map(Label, labels, scores.tolist()), key=lambda label: -label.score)


def _strings(texts: Any, pairs: bool = False) -> list[Any]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise EdgellmError("Give a list of texts, even for one.")
    listed = [
        tuple(t) if pairs and isinstance(t, list | tuple) and len(t) == 2 else t for t in texts
    ]
    for number, text in enumerate(listed, 1):
        if not all(isinstance(p, str) for p in (text if pairs and type(text) is tuple else [text])):
            raise EdgellmError(f"Text {number} is not a string.")
    return listed
