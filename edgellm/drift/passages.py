"""Cutting text into the passages that drift is measured on."""

from importlib import resources
from pathlib import Path

from edgellm.errors import EdgellmError
from edgellm.runtime.model import Model
from edgellm.text_files import read_text

PASSAGE_TOKENS = 512
# Far above any tokenizer's average, so that a long text need not be tokenized whole.
_CHARACTERS_PER_TOKEN = 32
_LEAST_TOKENS = 3  # one of context, one to score, and its target


def _characters_needed(chunks: int) -> int:
    return chunks * PASSAGE_TOKENS * _CHARACTERS_PER_TOKEN


def default_text() -> str:
    return resources.files("edgellm.drift").joinpath("default_text.txt").read_text("utf-8")


def read_text_file(path: Path, chunks: int) -> str:
    """As much of the file as `chunks` passages can use."""
    return read_text(path, _characters_needed(chunks))


def passages(model: Model, text: str, chunks: int) -> list[list[int]]:
    """Up to `chunks` consecutive passages, each starting with BOS if prompts do."""
    ids = model.text.encode(text[: _characters_needed(chunks)].strip(), add_special_tokens=False)
    start = model.text.start_ids()
    size = min(PASSAGE_TOKENS, model.manifest.context) - len(start)
    cut = [start + ids[at : at + size] for at in range(0, len(ids), size)][:chunks]
    cut = [passage for passage in cut if len(passage) >= _LEAST_TOKENS]
    if not cut:
        raise EdgellmError(f"The text has only {len(ids)} tokens. Give at least a sentence.")
    return cut


def first_scored(passage: list[int]) -> int:
    """Only the second half is scored, so that every prediction has some context."""
    return len(passage) // 2
