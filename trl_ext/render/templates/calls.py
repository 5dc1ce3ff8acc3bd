"""Learn how a template writes a tool call, so that one can be recognised in a model's answer."""

import json
import re

from trl_ext.render.templates.grammar import Grammar


class CallForm:
    def __init__(self, grammar: Grammar) -> None:
        """Learn the form, or raise `BadRow` if the template writes no calls."""
        before, between, after = grammar.around_a_call()
        self._start = re.compile(re.escape(before.strip()) + r"\s*([\w.-]+)")
        self._closing_tags = grammar.lexer.tags(after)
        self._is_json = '{"key":' in between.replace(" ", "")

    def tool_named(self, text: str) -> str | None:
        """Return the tool of the first call in `text`, if that call is well-formed."""
        if not (call := self._start.search(text)) or not all(tag in text[call.end() :] for tag in self._closing_tags):
            return None
        try:
            if self._is_json:
                json.JSONDecoder().raw_decode(text, text.index("{", call.start()))
        except ValueError:
            return None
        return call[1]
