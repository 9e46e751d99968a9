"""The files that hold a bundle's chat templates."""

import re
from collections.abc import Mapping

from edgellm.bundle.manifest import CHAT_TEMPLATE

DEFAULT, TOOL_USE = "default", "tool_use"
_FILE = re.compile(r"chat_template(?:\.([\w.-]{1,100}))?\.jinja")


def template_file(name: str) -> str | None:
    """None if no file of a bundle can have the name."""
    file = CHAT_TEMPLATE if name == DEFAULT else f"chat_template.{name}.jinja"
    return file if _FILE.fullmatch(file) else None


def templates_in(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """By the names that the checkpoint gave them."""
    matches = filter(None, map(_FILE.fullmatch, files))
    return {match[1] or DEFAULT: files[match[0]] for match in matches}
