"""Render rows as text, and find the characters to train."""

from trl_ext.render.spans.chat import MAX_UNROLLED, Rendered
from trl_ext.render.spans.markers import Markers
from trl_ext.render.spans.renderer import Outcome, Renderer, Texts
from trl_ext.render.templates.calls import CallForm
from trl_ext.render.templates.template import ChatTemplate
