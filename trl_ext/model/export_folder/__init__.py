"""What an export contains beside the trained weights, written so that older readers understand it too."""

from trl_ext.model.export_folder.template import takes_default
from trl_ext.model.export_folder.whole import complete_folder
