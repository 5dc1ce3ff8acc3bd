"""A model's answer beside its reference."""

from typing import NamedTuple


class Answer(NamedTuple):
    row: str
    turn: int  # counts the row's trained turns
    question: str  # the last thing that the user or a tool says, without the template
    prompt: str
    prompt_tokens: int
    room: int  # the most tokens that it could have had
    reference: str  # as the template writes it
    expected: str  # the reference without its reasoning and the template's own text
    text: str  # as the model wrote it
    generated: str  # that text, as `expected` is the reference
    stops: bool
    prediction: str  # the likeliest class if classes are scored, and otherwise `generated`
    confidence: float | None  # of that class
    expected_tool: str | None
    tool: str | None  # that a well-formed call names
    has_right_arguments: bool
    is_exact: bool
    is_right: bool  # by the task's own measure
