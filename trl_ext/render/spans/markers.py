"""Find spans by marker text. Markers are found in the text, so no merge of tokens at their edges can hide them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from trl_ext.render.spans.turns import Turn, is_quoted
from trl_ext.render.templates.lexer import any_of


class Markers:
    """Finds the turns between response and instruction markers. Each argument lists the spellings of one marker.

    >>> text = "Q: a A: b</s> Q: c A: d</s> "
    >>> [text[turn.start : turn.end] for turn in Markers(["A: "], ["Q: "], ["</s>"]).find(text)]
    ['b</s>', 'd</s>']
    """

    def __init__(self, response: Iterable[str], instruction: Iterable[str], stops: Iterable[str]) -> None:
        instruction = list(instruction)
        self._response, self._stop = re.compile(any_of(response)), re.compile(any_of(stops))
        self._instruction = re.compile(any_of(instruction)) if instruction else None

    def find(self, text: str, quotes: Sequence[int] = (), in_prompts: Sequence[int] = ()) -> list[Turn]:
        """Return the last response, or with an instruction marker each one.

        `quotes` are positions in the markup that messages quote, and `in_prompts` those of them outside any answer.
        """

        def matches(pattern: re.Pattern[str], skipped: Sequence[int], *bounds: int) -> Iterator[re.Match[str]]:
            return (match for match in pattern.finditer(text, *bounds) if not is_quoted(skipped, *match.span()))

        # A marker that the template never writes, such as "Answer:", is meant to be found in the messages.
        responses = list(matches(self._response, quotes)) or list(matches(self._response, in_prompts))
        instructions = []
        if self._instruction is None:
            responses = responses[-1:]
        elif not (instructions := list(matches(self._instruction, quotes)) or list(matches(self._instruction, ()))):
            return []
        upcoming = instructions[::-1]
        turns: list[Turn] = []
        for response in responses:
            if turns and response.start() < turns[-1].end:
                continue
            while upcoming and upcoming[-1].start() < response.end():
                upcoming.pop()
            # The instruction marker may itself begin with the token that stops the turn.
            end, bound = upcoming[-1].span() if upcoming else (len(text), len(text))
            stop = next(matches(self._stop, quotes, response.end(), bound), None)
            if stop and stop.start() <= end:
                turns.append(Turn(len(turns), response.end(), stop.end(), stop[0]))
            else:
                turns.append(Turn(len(turns), response.end(), end, None))
        return turns
