"""Rendering with the user's chat template, and what it is learned to do."""

from trl_ext.templates.calls import CallForm
from trl_ext.templates.grammar import Grammar, UnknownSpans
from trl_ext.templates.lexer import TAG, Lexer, any_of
from trl_ext.templates.reasoning import (
    ReasoningBlock,
    reasoning_of,
    thinking_switches,
    with_reasoning_apart,
    without_reasoning,
)
from trl_ext.templates.template import ChatTemplate, TemplateRefusal, replace_generation_tags
