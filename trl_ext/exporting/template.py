"""Make the trained template fit for serving: with the run's system prompt and options, and a parser for its answers."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress

import jinja2
from trl.chat_template_utils import add_response_schema

from trl_ext.core import Json, ProcessingClass, Row, Tokenizer, chat_template_of, tokenizer_of
from trl_ext.dialects import SYSTEM_ROLES

# No whitespace control at its end, so that the template's own first line is read as it was.
_BEFORE = (
    f"{{%- if messages and messages[0]['role'] not in {list(SYSTEM_ROLES)} %}}"
    "{%- set messages = [{'role': 'system', 'content': '"
)
_AFTER = "'}] + (messages | list) %}{%- endif %}\n"
_EARLIER_DEFAULT = re.compile(rf"\A{re.escape(_BEFORE)}.*{re.escape(_AFTER)}")
_OPTION = "{{%- if {0} is not defined or {0} is none %}}{{%- set {0} = {1} %}}{{%- endif %}}{{#- as trained #}}\n"
_EARLIER_OPTION = re.compile(r"^\{%- if (\w+) is not defined .*\{#- as trained #\}\n", re.MULTILINE)
# The escapes that every Jinja engine knows. `{%` is cut in two for the tools that search a template for tags.
_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "{%": "{' + '%"}


def prepare_template(
    processing_class: ProcessingClass, system_prompt: str | None, options: Row | None = None
) -> Iterator[str]:
    """Give the tokenizer its response schema, and each template the run's defaults. Yield remarks on those."""
    tokenizer, trained = tokenizer_of(processing_class), chat_template_of(processing_class)
    if not trained:
        return
    templates = dict(trained) if isinstance(trained, dict) else {"default": trained}
    _add_response_schema(tokenizer, templates.get("tool_use") or templates.get("default", ""))
    if options:
        templates = {name: _with_default_options(text, options) for name, text in templates.items()}
        yield f"The template's defaults are the chat_template_kwargs that were trained: {json.dumps(options)}."
    if system_prompt:
        fitting = [name for name, text in templates.items() if takes_default(tokenizer, text, system_prompt)]
        templates |= {name: with_default_prompt(templates[name], system_prompt) for name in fitting}
        if others := [name for name in templates if name not in fitting]:
            yield f"The template {others[0]!r} can't take the run's system_prompt as a default. Send it with each chat."
        else:
            yield "The run's system_prompt is the template's default."
    served = templates if isinstance(trained, dict) else templates["default"]
    processing_class.chat_template = tokenizer.chat_template = served


def with_default_prompt(template: str, prompt: str) -> str:
    """Put one line before the template that opens a chat with `prompt`, unless the chat has a system message."""
    return _BEFORE + _escaped(prompt) + _AFTER + _EARLIER_DEFAULT.sub("", template)


def _with_default_options(template: str, options: Row) -> str:
    """Put a line for each option before the template. Those of an earlier export stay, unless they are replaced."""
    own = _EARLIER_DEFAULT.sub("", template)
    lines = [_OPTION.format(name, _literal(value)) for name, value in options.items() if name.isidentifier()]
    rest = _EARLIER_OPTION.sub(lambda line: "" if line[1] in options else line[0], own)
    return template.removesuffix(own) + "".join(lines) + rest


def _literal(value: Json) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f"'{_escaped(value)}'" if isinstance(value, str) else str(value).lower()


def _escaped(text: str) -> str:
    for character, escaped in _ESCAPES.items():
        text = text.replace(character, escaped)
    return text


def takes_default(tokenizer: Tokenizer, template: str, prompt: str) -> bool:
    """Whether the default gives the text that training gave. A template that needs more than a chat gets it untried."""
    chat = [{"role": "user", "content": "Hello."}]

    def render(messages: list[dict[str, str]], ancestor: str) -> str | None:
        with suppress(jinja2.TemplateError, TypeError, ValueError):
            return tokenizer.apply_chat_template(messages, chat_template=ancestor, tokenize=False)
        return None

    trained = render([{"role": "system", "content": prompt}, *chat], template)
    if trained is None:
        return render(chat, template) is None
    return render(chat, with_default_prompt(template, prompt)) == trained


def _add_response_schema(tokenizer: Tokenizer, template: str) -> None:
    """TRL knows a template by its exact text, so it is shown the one template, without an earlier export's lines."""
    shown = copy.copy(tokenizer)
    shown.chat_template = _EARLIER_OPTION.sub("", _EARLIER_DEFAULT.sub("", template))
    with suppress(ValueError):  # a template that TRL doesn't know
        tokenizer.response_template = add_response_schema(shown).response_template
