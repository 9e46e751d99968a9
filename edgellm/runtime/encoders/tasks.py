"""An encoder's calls."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.manifest import Manifest
from edgellm.errors import EdgellmError
from edgellm.runtime.encoders.batches import Floats, Item, Run, run_items
from edgellm.runtime.encoders.pooling import FUNCTIONS, finished, pooled
from edgellm.runtime.encoders.spans import Answer, Entity, best_answer, entities
from edgellm.runtime.encoders.tokenizing import EncoderTokenizer, Input, Tokens
from edgellm.runtime.text.tokenizer import TextTokenizer, checked_ids, required

_MASK_CANDIDATES = 5
_WINDOWS_AT_ONCE = 64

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


class Encoder:
    """A text past the model's length is refused, unless `truncate` is set."""

    def __init__(
        self, manifest: Manifest, text: TextTokenizer | None, projections: bytes | None, run: Run
    ) -> None:
        self.manifest = manifest
        self._text = text
        self._run = run
        self._projections = dict(np.load(io.BytesIO(projections))) if projections else {}

    @property
    def text(self) -> TextTokenizer:
        return required(self._text)

    @cached_property
    def _tokenizer(self) -> EncoderTokenizer:
        encoding = self._encoding("encode")
        max_length = min(encoding.longest_text, self.manifest.context)
        side = encoding.truncation_side
        return EncoderTokenizer(self.text.tokenizer, max_length, side, encoding.lower_case)

    def _encoding(self, action: str, *tasks: str) -> Encoding:
        if not self.manifest.encoding or (tasks and self.manifest.task not in tasks):
            raise wrong_task(self.manifest, action)
        return self.manifest.encoding

    def encode(self, ids: ArrayLike, types: ArrayLike | None = None) -> Floats:
        """The last hidden state, [len(ids), hidden]."""
        return next(self._results([self._item(ids, types)]))[2]

    def head(self, ids: ArrayLike, types: ArrayLike | None = None) -> Floats:
        """The head's outputs for every token. A whole text's are the first token's."""
        return next(self._results([_every_token(self._item(ids, types))]))[1]

    def embed(
        self, texts: Iterable[str], *, prompt_name: str | None = None, truncate: bool = False
    ) -> Floats:
        """[len(texts), size]. `prompt_name` is one of the checkpoint's, such as "query"."""
        return self.embed_counted(texts, prompt_name=prompt_name, truncate=truncate)[0]

    def embed_counted(
        self, texts: Iterable[str], *, prompt_name: str | None = None, truncate: bool = False
    ) -> tuple[Floats, int]:
        """As `embed`, with the number of tokens that the model read."""
        encoding = self._encoding("embed")
        prompt, pooling = _prompt(encoding, prompt_name), encoding.pooling
        items = self._items((prompt + text for text in _strings(texts)), truncate)
        prompt_tokens = 0
        if prompt and not pooling.include_prompt:
            (ids,) = (item.ids for item in self._items([prompt], truncate=True))
            prompt_tokens = len(ids) - (int(ids[-1]) in self.text.special)
        width = encoding.output_size if pooling.modes == ("head",) else encoding.hidden_size
        vectors = np.empty((len(items), width * len(pooling.modes)), np.float32)
        for index, head, hidden in self._results(items):
            vectors[index] = pooled(pooling, head, hidden, prompt_tokens)
        return finished(pooling, self._projections, vectors), _count(items)

    def rerank(
        self,
        query: str,
        passages: Iterable[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        """A score for each passage, the higher the better."""
        return self.rerank_counted(query, passages, prompt_name=prompt_name, truncate=truncate)[0]

    def rerank_counted(
        self,
        query: str,
        passages: Iterable[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> tuple[Floats, int]:
        """As `rerank`, with the number of tokens that the model read."""
        encoding = self._encoding("rerank", "sequence-classification")
        if encoding.output_size > 2:
            raise EdgellmError(
                f"This model has {encoding.output_size} labels, and a reranker has one or two. "
                "Use `classify`."
            )
        query = _prompt(encoding, prompt_name) + _strings([query])[0]
        items = self._items(((query, passage) for passage in _strings(passages)), truncate)
        function = FUNCTIONS[encoding.rerank_scores or encoding.scores]
        return function(self._logits(items))[:, -1], _count(items)

    def classify(
        self, texts: Iterable[Input], *, truncate: bool = False
    ) -> list[list[Label]] | list[list[Entity]]:
        """For each text or pair, its labels, likeliest first; or for token labels, its entities."""
        encoding = self._encoding("classify", "sequence-classification", "token-classification")
        if self.manifest.task == "sequence-classification":
            rows = self.scores(_strings(texts, pairs=True), truncate)
            labelled = (map(Label, encoding.labels, row.tolist()) for row in rows)
            return [sorted(labels, key=lambda label: -label.score) for labels in labelled]
        strings = _strings(texts)
        tokens = list(self._tokenizer.encode(strings, truncate, offsets=True))
        results = self._results([_every_token(self._item_of(text)) for text in tokens])
        found = {i: entities(strings[i], tokens[i], x, encoding.labels) for i, x, _ in results}
        return [found[index] for index in range(len(tokens))]

    def answer(self, question: str, context: str) -> Answer:
        """The span of `context` that best answers. A long one is read in windows."""
        self._encoding("answer", "question-answering")
        _strings([question, context])
        unread, found = self._tokenizer.windows(question, context), list[Answer | None]()
        while windows := list(islice(unread, _WINDOWS_AT_ONCE)):
            results = self._results([_every_token(self._item_of(window)) for window in windows])
            found += (best_answer(context, windows[index], logits) for index, logits, _ in results)
        if not any(found):
            raise EdgellmError("The context is empty. Give some text to find the answer in.")
        return max(filter(None, found), key=lambda answer: answer.score)

    def fill(self, texts: Iterable[str], *, truncate: bool = False) -> list[list[list[Label]]]:
        """For each text, and each mask token in it, the likeliest words."""
        self._encoding("fill in masks", "fill-mask")
        mask, items = self.manifest.special_tokens.get("mask_token", "[MASK]"), []
        mask_id = self.text.tokenizer.token_to_id(mask)
        for number, item in enumerate(self._items(_strings(texts), truncate), 1):
            if not (masks := np.flatnonzero(item.ids == mask_id).tolist()):
                raise EdgellmError(f"Text {number} has no {mask}. Put one where a word is missing.")
            items.append(replace(item, logit_indices=masks))
        found = {i: list(map(self._candidates, logits)) for i, logits, _ in self._results(items)}
        return [found[index] for index in range(len(items))]

    def scores(self, texts: Sequence[Input], truncate: bool = False) -> Floats:
        """[len(texts), labels], in the order of the labels."""
        encoding = self._encoding("classify", "sequence-classification")
        prompt = _prompt(encoding, None)
        prompted = (prompt + t if isinstance(t, str) else (prompt + t[0], t[1]) for t in texts)
        return FUNCTIONS[encoding.scores](self._logits(self._items(prompted, truncate)))

    def _logits(self, items: list[Item]) -> Floats:
        logits = np.empty((len(items), self._encoding("encode").output_size), np.float32)
        for index, head, _ in self._results(items):
            logits[index] = head[0]
        return logits

    def _candidates(self, logits: Floats) -> list[Label]:
        probs = FUNCTIONS["softmax"](logits)
        best = np.argsort(-logits)[:_MASK_CANDIDATES].tolist()
        return [Label(self.text.decode([token]).strip(), float(probs[token])) for token in best]

    def _results(self, items: list[Item]) -> Iterator[tuple[int, Floats, Floats]]:
        return run_items(self._run, self._encoding("encode"), items)

    def _items(self, texts: Iterable[Input], truncate: bool) -> list[Item]:
        return list(map(self._item_of, self._tokenizer.encode(texts, truncate)))

    def _item_of(self, tokens: Tokens) -> Item:
        typed = self._encoding("encode").typed_pairs
        return Item(tokens.ids, tokens.types if typed else np.zeros_like(tokens.types))

    def _item(self, ids: ArrayLike, types: ArrayLike | None) -> Item:
        count = self._encoding("encode").types or 1
        tokens = checked_ids(ids, self.manifest.vocab_size, self.manifest.context)
        kinds = np.zeros(len(tokens), int) if types is None else np.asarray(types)
        if kinds.shape != (len(tokens),) or not np.isin(kinds, range(count)).all():
            raise EdgellmError(f"Give a type for each token, from 0 to {count - 1}.")
        return Item(np.array(tokens), kinds)


def _prompt(encoding: Encoding, prompt_name: str | None) -> str:
    name = prompt_name or encoding.default_prompt
    if name and name not in encoding.prompts:
        known = ", ".join(encoding.prompts) or "none"
        raise EdgellmError(f"This model has no prompt called {name!r}. It has {known}.")
    return encoding.prompts[name] if name else ""


def _every_token(item: Item) -> Item:
    return replace(item, logit_indices=range(len(item.ids)))


def _count(items: list[Item]) -> int:
    return sum(len(item.ids) for item in items)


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
