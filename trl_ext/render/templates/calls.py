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
        self._under = re.findall(r'"(\w+)":\{"key":', between.replace(" ", ""))  # the arguments' key beside the name

    def split(self, text: str) -> tuple[str, list[tuple[str, object] | None]]:
        """Return the text before the first call, and each call as `call_in` gives it."""
        starts = [call.start() for call in self._start.finditer(text)]
        return text[: min(starts, default=None)], [self.call_in(text[start:]) for start in starts]

    def call_in(self, text: str) -> tuple[str, object] | None:
        """Return the tool and the arguments of the first call in `text`, if that call is well-formed.

        Arguments in JSON are parsed, so their order and spacing don't count. Others are kept as text.
        """
        if not (call := self._start.search(text)) or not all(tag in text[call.end() :] for tag in self._closing_tags):
            return None
        if not self._is_json:
            end = text.index(self._closing_tags[-1], call.end()) if self._closing_tags else len(text)
            return call[1], text[call.end() : end].strip()
        try:
            start = text.index("{", call.start())
            found = json.JSONDecoder().raw_decode(text, start)[0]
            return call[1], found.get(self._under[0]) if self._under and start < call.start(1) else found
        except ValueError:
            return None
