"""Take the reasoning and the template's own text out of what a model writes."""

from typing import NamedTuple


class AnswerForm(NamedTuple):
    r"""What a template writes in an answer, between the generation prompt and the stop token.

    <think>Hm.</think>\n<answer>Dawn.</answer>        <answer>Dawn.</answer>
              └─after_reasoning┘     └closing┘        └opening┘    └closing┘
    """

    opening: str = ""
    after_reasoning: tuple[str, ...] = ()  # the first of these that an answer has ends its reasoning
    closing: str = ""

    def content(self, text: str) -> str:
        """Spaces that the template didn't write are kept, as they may be a fault of the data."""
        if edge := next((edge for edge in self.after_reasoning if edge in text), None):
            text = text.rpartition(edge)[2].lstrip("\n")
        for opening in (self.opening, self.opening.strip()):
            text = text.removeprefix(opening)
        return text.removesuffix(self.closing).removesuffix(self.closing.strip())
