"""Write a Modelfile. Ollama doesn't run Jinja, so its template is put together from what the trained one writes."""

import re
from contextlib import suppress
from typing import NamedTuple

import jinja2

from trl_ext.core import Row, Tokenizer

_MARK = "Zq{}qZ"


class _Pieces(NamedTuple):
    """What a template writes around the contents."""

    without_system: str  # up to the first question
    before_system: str
    after_system: str
    after_question: str  # through the generation prompt, if it is the last
    before_answer: str
    after_answer: str  # up to the next question

    def render(self, system: str | None, contents: list[str]) -> str:
        """Do what the Go template does."""
        text = self.without_system if system is None else self.before_system + system + self.after_system
        for index, content in enumerate(contents):
            text += self.before_answer + content + self.after_answer if index % 2 else content
        return text + self.after_question

    def in_go(self) -> str:
        """Each piece is a quoted string, so that no text of the template or of a system prompt is read as code."""
        own = _Pieces(*(f"{{{{ {_quoted(piece)} }}}}" for piece in self))
        return (
            f"{{{{ if .System }}}}{own.before_system}{{{{ .System }}}}{own.after_system}"
            f"{{{{ else }}}}{own.without_system}{{{{ end }}}}"
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
            f"{own.before_answer}{{{{ .Content }}}}{own.after_answer}{{{{ end }}}}{{{{ end }}}}{own.after_question}"
        )


def _quoted(text: str) -> str:
    """Three quotes in a row would end the Modelfile's value, and Ollama drops what isn't printable."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else _escaped(c) for c in text) + '"'


def _escaped(character: str) -> str:
    code = ord(character)
    return "\\n" if character == "\n" else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def _prompt(tokenizer: Tokenizer, system: str | None, contents: list[str]) -> str:
    messages: list[Row] = [] if system is None else [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    adds_bos = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return text.removeprefix(tokenizer.bos_token) if adds_bos else text  # as the server adds it


def _pieces(tokenizer: Tokenizer) -> _Pieces | None:
    """Return None unless they give the template's own text for other chats too."""
    marks = [_MARK.format(number) for number in range(4)]
    with suppress(jinja2.TemplateError, TypeError, ValueError):
        first, before_answer, after_answer, last = re.split(_MARK.format(r"\d"), _prompt(tokenizer, None, marks[1:]))
        before_system, after_system, _ = re.split(_MARK.format(r"\d"), _prompt(tokenizer, marks[0], marks[1:2]))
        pieces = _Pieces(first, before_system, after_system, last, before_answer, after_answer)
        chats = [(system, list("abcde"[:count])) for system in (None, "Be brief.") for count in (1, 3, 5)]
        if all(pieces.render(*chat) == _prompt(tokenizer, *chat) for chat in chats):
            return pieces
    return None


def modelfile(weights: str, tokenizer: Tokenizer, stops: list[str]) -> tuple[str, str]:
    """Return its text, and a remark on what it can do."""
    # Ollama's own defaults sample and penalize repeats, and the run's answers were scored with neither.
    lines = [f"FROM ./{weights}", "PARAMETER repeat_penalty 1", "PARAMETER temperature 0"]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    remark = "The template can't be put into Ollama's form. Write a TEMPLATE yourself, or use llama-server."
    if tokenizer.chat_template and (pieces := _pieces(tokenizer)):
        lines.append(f'TEMPLATE """{pieces.in_go()}"""')
        remark = "The Modelfile's template writes plain chats as trained. For tools, use llama-server."
    return "\n".join(lines) + "\n", remark
