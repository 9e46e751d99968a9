"""Noticing that a checkpoint's folder has changed, without reading its weights."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# By name and not by suffix, since a training run keeps its logs and state in the same folder.
_INPUT = re.compile(
    r"(.*_)?config([._].*)?\.json|(modules|added_tokens|special_tokens_map|tekken)\.json"
    r"|(tokenizer|vocab|merges|chat_template)([._-].*)?\.(json|txt)|.*\.index\.json"
    r"|.*\.(safetensors|model|jinja)|(pytorch|adapter)_model.*\.bin"
)
_TEMPLATES = "additional_chat_templates"
_SMALL_BYTES = 1 << 20
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_FIRST_SUFFIXES = {".json", ".jinja", ".safetensors", ".bin", ".model"}


def fingerprint(folder: Path) -> str:
    """A digest of the inputs' contents, and one of their change times."""
    paths = input_files(folder)
    return f"{_contents(folder, paths)}-{_change_times(paths)}"


def is_untouched(folder: Path, recorded: str) -> bool:
    """False after any write to an input, even one that restores its size and modification time."""
    return recorded.partition("-")[2] == _change_times(input_files(folder))


def has_same_contents(folder: Path, recorded: str) -> bool:
    """Stays true for a copy that keeps modification times, and after a change of owner or mode."""
    contents, has_two_parts, _ = recorded.partition("-")
    if has_two_parts:
        return contents == _contents(folder, input_files(folder))
    # As bundles before format 6 recorded it.
    files = (p for p in sorted(folder.iterdir()) if p.is_file() and p.suffix in _FIRST_SUFFIXES)
    return recorded == _digest((p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files)


def input_files(folder: Path) -> list[Path]:
    """What an export may read. A subfolder counts only if the checkpoint refers to it."""
    modules = _json(folder / "modules.json", list)
    named = (module.get("path") for module in modules if isinstance(module, dict))
    folders = {folder, *_within(folder, named)}
    folders |= {inner / _TEMPLATES for inner in folders}
    paths = {p for f in folders if f.is_dir() for p in f.iterdir() if _INPUT.fullmatch(p.name)}
    for config in [path for path in paths if path.match("config*.json")]:
        paths.update(_within(config.parent, [_json(config, dict).get("transformers_weights")]))
    for index in [path for path in paths if path.name.endswith(".index.json")]:
        if isinstance(shards := _json(index, dict).get("weight_map"), dict):
            paths.update(_within(index.parent, set(map(str, shards.values()))))
    return sorted(path for path in paths if path.is_file())


def is_inside(name: str) -> bool:
    """Whether a path that a checkpoint gives stays within its folder."""
    return "\0" not in name and not Path(name).is_absolute() and ".." not in Path(name).parts


def _within(folder: Path, names: Iterable[object]) -> Iterator[Path]:
    return (folder / name for name in names if isinstance(name, str) and is_inside(name))


def _json(path: Path, kind: type) -> Any:
    """Empty if the file is absent or damaged, which is for the export to report."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return kind()
    return content if isinstance(content, kind) else kind()


def _change_times(paths: list[Path]) -> str:
    stats = ((path, path.stat()) for path in paths)
    return _digest(
        (str(path), str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in stats
    )


def _contents(folder: Path, paths: list[Path]) -> str:
    return _digest((path.relative_to(folder).as_posix(), _sampled(path)) for path in paths)


def _sampled(path: Path) -> str:
    """A small file is read whole. For a large one, its modification time covers what is skipped."""
    stat = path.stat()
    if stat.st_size <= _SMALL_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    digest = hashlib.sha256(repr((stat.st_size, stat.st_mtime_ns)).encode())
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(stat.st_size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
