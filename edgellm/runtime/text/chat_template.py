"""Rendering a checkpoint's chat template. It is untrusted, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgellm.bundle.templates import DEFAULT, TOOL_USE, templates_in
from edgellm.errors import EdgellmError, summary
from edgellm.runtime.text.messages import Messages


class _GenerationTag(Extension):
    """Templates mark the assistant's words with this tag for training. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplates:
    """A bundle's templates, each compiled when it is first used."""

    def __init__(self, files: Mapping[str, bytes], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources = templates_in(files)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        self._compile = cache(lambda name: environment.from_string(sources[name].decode()))

    def render(
        self, messages: Messages, tools: object = None, add_generation_prompt: bool = True
    ) -> str:
        template = self._template(TOOL_USE if tools and TOOL_USE in self._sources else DEFAULT)
        try:
            return template.render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=tools,
                documents=None,
            )
        except Exception as error:  # a template can raise anything that Python can
            raise EdgellmError(
                f"The model's chat template refused these messages: {summary(error)}"
            ) from error

    def _template(self, name: str) -> Template:
        if name not in self._sources:
            named = f", only templates named {', '.join(self._sources)}" if self._sources else ""
            raise EdgellmError(
                f"This model has no chat template{named}. Give it a raw prompt (`edgellm run "
                "--raw`, or `generate`), or use its instruction-tuned version."
            )
        try:
            return self._compile(name)
        except TemplateError as error:
            raise EdgellmError(
                f"The model's chat template is not valid Jinja: {summary(error)}. Use a raw prompt."
            ) from error
