"""A checkpoint's chat templates, by their file names in a bundle."""

from contextlib import suppress
from typing import Any

from edgellm.bundle.templates import DEFAULT, template_file
from edgellm.checkpoints.text.tokenizer_files import PROCESSOR_TEMPLATE, SETTINGS, TokenizerFiles
from edgellm.checkpoints.validation import bad_value
from edgellm.errors import notice


def read_templates(files: TokenizerFiles, tokenizer: Any) -> dict[str, bytes]:
    templates = _by_name(tokenizer.chat_template, SETTINGS)
    # A model that also takes images may keep its only template where its processor reads it.
    processors = _by_name(
        files.read_json(PROCESSOR_TEMPLATE).get("chat_template"), PROCESSOR_TEMPLATE
    )
    if not templates and DEFAULT in processors:
        if not _takes_strings(processors[DEFAULT], tokenizer):
            notice(f"{PROCESSOR_TEMPLATE} is ignored, since it does not take plain text.")
            return {}
        notice(f"The tokenizer has no chat template, so the one in {PROCESSOR_TEMPLATE} is used.")
        templates = processors
    embedded = _by_name(files.settings.get("chat_template"), SETTINGS)
    for file, others in ((SETTINGS, embedded), (PROCESSOR_TEMPLATE, processors)):
        if any(templates.get(name, "").split() != other.split() for name, other in others.items()):
            notice(
                f"The chat template in {file} differs from the one that transformers' tokenizer "
                "uses, and is ignored."
            )
    if templates and DEFAULT not in templates:
        notice(f"No chat template is named {DEFAULT}, so a chat without tools will be refused.")
    kept = {}
    for name, template in templates.items():
        if target := template_file(name):
            kept[target] = template.encode(errors="replace")
        else:
            notice(f"The chat template named {name!r} is left out, since no file can be so named.")
    return kept


def _by_name(saved: Any, file: str) -> dict[str, str]:
    if isinstance(saved, list):
        with suppress(TypeError, KeyError):
            saved = {entry["name"]: entry["template"] for entry in saved}
    named = saved if isinstance(saved, dict) else {DEFAULT: saved} if saved else {}
    if not all(isinstance(part, str) for pair in named.items() for part in pair):
        entry = '{"name": ..., "template": ...}'
        raise bad_value(file, f"chat_template must be a string, or a list of {entry} objects")
    return named


def _takes_strings(template: str, tokenizer: Any) -> bool:
    """Some take only lists of parts, and would drop a string."""
    message = {"role": "user", "content": "Shown here"}
    with suppress(Exception):  # a template can raise anything that Python can
        shown = tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)
        return message["content"] in shown
    return False
