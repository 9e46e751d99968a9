"""modules.json, which lists the stages of a sentence-transformers model."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import msgspec

from edgellm.checkpoints.validation import lacks
from edgellm.errors import EdgellmError, summary

MODULES = "modules.json"
_LIBRARY = "sentence_transformers."
# The first versions had a class for each family.
_OLD_TRANSFORMERS = {"BERT", "RoBERTa", "DistilBERT", "XLMRoBERTa"}


class _Entry(msgspec.Struct):
    type: str
    path: str
    name: str | None = None


@dataclass(frozen=True)
class Module:
    kind: str  # its class, with the package unless that is sentence-transformers
    folder: str


def read_modules(path: Path | None) -> list[Module]:
    """In the order in which they run. The first is the Transformer."""
    if path is None:
        return []
    try:
        entries = msgspec.convert(json.loads(path.read_bytes()), list[_Entry])
    except (ValueError, RecursionError) as error:
        cause = summary(error)
        raise EdgellmError(f"{path} is not a list of modules ({cause}). Fix it.") from error
    if not entries:
        raise EdgellmError(f"{path} lists no module. Fix or remove it.")
    names = [entry.name for entry in entries if entry.name is not None]
    if len(set(names)) < len(names):  # sentence-transformers would lose one of them
        raise EdgellmError(f"{path} gives two modules the same name. Rename one.")
    modules = [Module(_kind(entry.type), _folder(entry.path)) for entry in entries]
    if modules[0].kind != "Transformer":
        raise lacks(MODULES, f"the module {modules[0].kind} in place of a Transformer")
    return modules


def _kind(class_path: str) -> str:
    if not class_path.startswith(_LIBRARY):
        return class_path
    name = class_path.rpartition(".")[2]
    return "Transformer" if name in _OLD_TRANSFORMERS else name


def _folder(path: str) -> str:
    folder = PurePosixPath(path.replace("\\", "/"))
    if folder.is_absolute() or ".." in folder.parts or ":" in path or "\0" in path:
        raise lacks(MODULES, f"a module outside the checkpoint, in {path!r}")
    return "/".join(folder.parts)
