"""Cutting text into the passages that drift is measured on."""

from importlib import resources
from pathlib import Path

from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.model import Model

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
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_characters_needed(chunks))
    except UnicodeDecodeError as error:
        raise EdgellmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise EdgellmError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def passages(model: Model, text: str, chunks: int) -> list[list[int]]:
    """Up to `chunks` consecutive passages, each starting with BOS if prompts do."""
    whole_number("chunks", chunks, 1)
    ids = model.text.encode(text[: _characters_needed(chunks)].strip(), add_special_tokens=False)
    prompt, plain = model.text.encode("a"), model.text.encode("a", add_special_tokens=False)
    start = prompt[: prompt.index(plain[0])]
    size = min(PASSAGE_TOKENS, model.manifest.context) - len(start)
    cut = [start + ids[at : at + size] for at in range(0, len(ids), size)][:chunks]
    cut = [passage for passage in cut if len(passage) >= _LEAST_TOKENS]
    if not cut:
        raise EdgellmError(f"The text has only {len(ids)} tokens. Give at least a sentence.")
    return cut


def first_scored(passage: list[int]) -> int:
    """Only the second half is scored, so that every prediction has some context."""
    return len(passage) // 2
