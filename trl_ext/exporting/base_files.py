"""Copy what the model needs of its base's files. A folder may hold anything of its user's, so nothing else goes."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer
from transformers.dynamic_module_utils import get_relative_imports

from trl_ext.core import Tokenizer, write_json
from trl_ext.exporting.lineage import Ancestor, UnreachableError

_VOCABULARY = re.compile(
    r"vocab\.(json|txt)|merges\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model(\.v\w+)?|\w+\.tiktoken"
)
PROCESSOR_OR_LICENCE = re.compile(
    r"\w*processor_config\.json|(?i:(model_)?licen[cs]e|notice|copying|use_policy)([-_][A-Z\d.]+)?(\.(md|txt|pdf))?"
)


def copy_other_files(
    ancestor: Ancestor, folder: Path, tokenizer: Tokenizer, *, trust_remote_code: bool
) -> Iterator[str]:
    """Copy those that the folder lacks. Yield remarks on what was copied, and on any gap."""
    lacking = sorted(name for name in ancestor.sizes if not (folder / name).exists())
    vocabulary = [name for name in lacking if _VOCABULARY.fullmatch(name)]
    if vocabulary and _has_other_tokens(ancestor, tokenizer, trust_remote_code):
        yield f"Left out {', '.join(vocabulary)} of {ancestor.name}, as the run has another vocabulary."
        vocabulary = []
    names, copied = [*vocabulary, *filter(PROCESSOR_OR_LICENCE.fullmatch, lacking)], []
    # Each round may bring a config that names more code, or code that imports more.
    while names := [name for name in dict.fromkeys([*names, *code_named_in(folder)]) if name in lacking]:
        for name in names:
            lacking.remove(name)
            try:
                original = ancestor.fetch(name)
            except UnreachableError as error:
                yield f"The export lacks {name} of {ancestor.name}: {error}"
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / name)
            copied.append(name)
            if name == "processor_config.json":
                _remove_template(folder / name)
    if copied:
        yield f"Copied from {ancestor.name}: {', '.join(copied)}."


def code_named_in(folder: Path) -> Iterator[str]:
    """Yield the files that the folder's configs name under `auto_map`, and those that its code imports."""
    for config in folder.glob("*config.json"):
        named = json.loads(config.read_bytes()).get("auto_map") or {}
        for classes in named.values() if isinstance(named, dict) else [named]:
            for name in filter(None, [classes] if isinstance(classes, str) else classes):
                yield name.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"
    for file in folder.rglob("*.py"):
        for module in get_relative_imports(file):
            yield (file.parent.relative_to(folder) / f"{module.replace('.', '/')}.py").as_posix()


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
