"""Turn a folder of saved weights into a whole export."""

from pathlib import Path

from transformers import PreTrainedConfig

from trl_ext.core import ProcessingClass, tokenizer_of
from trl_ext.exporting.base_files import copy_other_files
from trl_ext.exporting.extra_tensors import copy_extra_tensors
from trl_ext.exporting.lineage import ancestors_of
from trl_ext.exporting.older_config import add_older_names
from trl_ext.exporting.older_tokenizer import widen_tokenizer_config
from trl_ext.exporting.template import prepare_template
from trl_ext.images import sees_images
from trl_ext.runs import Run


def complete_folder(
    folder: Path,
    run: Run,
    config: PreTrainedConfig,
    processing_class: ProcessingClass,
    *,
    base_model: str | None,
    trust_remote_code: bool,
) -> list[str]:
    """Add the tokenizer, what the base had beside its model, and the settings' older names. Return remarks on those.

    `processing_class` gets the template that is saved.
    """
    tokenizer = tokenizer_of(processing_class)
    remarks = list(prepare_template(processing_class, run.identity.get("system_prompt"), run.chat_template_kwargs))
    processing_class.save_pretrained(folder)
    if sees_images(processing_class):  # for readers that know only its own file, where the base's may be out of date
        processing_class.image_processor.save_pretrained(folder)
    ancestors, gaps = ancestors_of(str(run.folder), base_model)
    for ancestor in ancestors:
        remarks += copy_other_files(ancestor, folder, tokenizer, trust_remote_code=trust_remote_code)
    remarks += copy_extra_tensors(ancestors[-1], folder, config)
    remarks += add_older_names(folder, type(config))
    widen_tokenizer_config(folder, tokenizer)
    return [*remarks, *gaps]
