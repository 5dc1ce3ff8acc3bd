"""Copy the base's files that training doesn't touch, such as its licence, its code and its processor's settings."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from transformers import AutoTokenizer

from trl_ext.core import Tokenizer, write_json
from trl_ext.model.export_folder.lineage import Ancestor, UnreachableError

LARGEST_FILE_BYTES = 64 << 20  # a larger one is taken for weights in a format that we don't know
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|gguf|ggml|pth?|ckpt|h5|keras|msgpack|onnx(_data)?|ot|tflite|pb|np[yz]|pkl|nemo|distcp|engine"
    r"|mlmodel|mlpackage|pte|litertlm|task|llamafile|tar|zip)\b|(^|/)consolidated\b"
)
# These describe the base's weights, tokenizer or template, and some readers prefer them to what was trained.
_OF_THE_UNTRAINED = re.compile(
    r"(\w*(generation|adapter|tokenizer|quant\w*)_)?config\.json|(tokenizer|special_tokens_map|added_tokens|tekken)\.json"
    r"|params\.json|chat_template\.json|.*\.jinja|Modelfile|README\.md|(original|onnx)/.*"
)
_OF_A_RUN = re.compile(
    r"trl_ext_.*|(data_report|trainer_state|\w+_results)\.json|latest|zero_to_fp32\.py|.*\.log|.*tfevents.*"
    r"|(checkpoint-\d+|global_step\d+|runs|wandb|_[^/]*)/.*|_trl_ext.*|(.*/)?(\.|__pycache__/).*"
)
_VOCABULARY = re.compile(r"vocab\.(json|txt)|merges\.txt|[^/]*\.(model(\.v\w+)?|tiktoken)")
# A run's folder may contain anything of its user's, so it gives only what is known to belong to a model.
_OF_A_MODEL = re.compile(
    rf"\w*processor_config\.json|(?i:licen[cs]e|notice)[^/]*|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
    rf"|{_VOCABULARY.pattern}"
)


def copy_other_files(
    ancestor: Ancestor, folder: Path, tokenizer: Tokenizer, *, trust_remote_code: bool
) -> Iterator[str]:
    """Copy the ancestor's files that the folder lacks, without weights or a run's state. Yield remarks on any gap."""
    names = [name for name in _other_files(ancestor) if not (folder / name).exists()]
    vocabulary = [name for name in names if _VOCABULARY.fullmatch(name)]
    if vocabulary and _has_other_tokens(ancestor, tokenizer, trust_remote_code):
        names = [name for name in names if name not in vocabulary]
        yield f"Left out {', '.join(vocabulary)} of {ancestor.name}, as the run has another vocabulary."
    for name in names:
        if ancestor.sizes[name] > LARGEST_FILE_BYTES:
            yield f"Left out {name} of {ancestor.name}, as it is large enough to be weights. Copy it if it is needed."
            continue
        try:
            original = ancestor.fetch(name)
        except UnreachableError as error:
            yield f"The export lacks {name} of {ancestor.name}: {error}"
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, folder / name)
        if name == "processor_config.json":
            _remove_template(folder / name)


def _other_files(ancestor: Ancestor) -> Iterator[str]:
    with_weights = {PurePosixPath(name).parts[0] for name in ancestor.sizes if _WEIGHTS.search(name)}
    for name in sorted(ancestor.sizes):
        is_wanted = _OF_A_MODEL.fullmatch(name) if ancestor.is_run else not _OF_A_RUN.fullmatch(name)
        if is_wanted and PurePosixPath(name).parts[0] not in with_weights and not _OF_THE_UNTRAINED.fullmatch(name):
            yield name


def _has_other_tokens(ancestor: Ancestor, tokenizer: Tokenizer, trust_remote_code: bool) -> bool:
    """Whether the run's vocabulary differs from the ancestor's, in more than added tokens."""
    try:
        theirs = AutoTokenizer.from_pretrained(
            ancestor.folder or ancestor.name, revision=ancestor.revision, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError, ImportError):  # nothing to compare with
        return False
    ours, added = tokenizer.get_vocab(), theirs.get_added_vocab()
    return any(ours.get(token) != id_ for token, id_ in theirs.get_vocab().items() if token not in added)


def _remove_template(file: Path) -> None:
    """Remove the template from a processor's config, where it would be preferred to the trained one."""
    settings = json.loads(file.read_bytes())
    if settings.pop("chat_template", None):
        write_json(file, settings)
