"""Rows to text, and which of its characters are trained."""

from trl_ext.spans.chat import Rendered
from trl_ext.spans.markers import Markers
from trl_ext.spans.renderer import Outcome, Renderer, Texts
