"""Write a run as a plain transformers folder or as GGUF, checked against the model that was trained.

What is pushed to the Hub is made here too, as both must hold nothing private.
"""

from trl_ext.exporting.formats import export
from trl_ext.exporting.outgoing import STAYING, copy_checkpoint, copy_model
from trl_ext.exporting.template import takes_default
