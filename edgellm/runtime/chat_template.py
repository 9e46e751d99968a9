"""Rendering a checkpoint's chat template. It is untrusted, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgellm.errors import EdgellmError, summary


class _GenerationTag(Extension):
    """Templates mark the assistant's words with this tag for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    return json.dumps(value, **{"ensure_ascii": False, **options})


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise EdgellmError(
                f"The model's chat template is not valid Jinja: {summary(error)}. Use a raw prompt."
            ) from error

    def render(self, messages: Sequence[Mapping[str, Any]], tools: object = None) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=tools, documents=None
            )
        except Exception as error:  # a template can raise anything that Python can
            raise EdgellmError(
                f"The model's chat template refused these messages: {summary(error)}"
            ) from error
