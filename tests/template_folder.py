"""`make templates`: each template gives the reference's labels, or an error with the cause.

It runs those that TRL ships, or with TEMPLATES=folder each *.jinja there.
"""

import os
import re
from pathlib import Path

import pytest
from by_prefixes import CHATS, STOPS, assert_labels_are_the_references, lacks_something
from vocabularies import NOT_FOR_TEXT, TEMPLATES, small_tokenizer

from trl_ext.errors import BadRow

FILES = sorted(Path(os.environ.get("TEMPLATES") or TEMPLATES).resolve().glob("*.jinja"))
FILES = [file for file in FILES if file.stem.removesuffix("_training") not in NOT_FOR_TEXT]
CAUSES = r"the chat template (drops .* message \d|never writes|fails on it(, as| \(roles.*\):) \S)|the text before message \d is not"


def test_the_folder_has_templates():
    assert FILES


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_template_gives_the_references_labels_or_names_the_cause(file, chat):
    tokenizer = small_tokenizer(source := file.read_text(encoding="utf-8"))
    tokenizer.add_tokens([stop for stop in STOPS if stop in source], special_tokens=True)
    try:
        assert_labels_are_the_references(tokenizer, CHATS[chat])
    except BadRow as refusal:
        assert re.search(CAUSES, str(refusal)) and lacks_something(tokenizer, CHATS[chat])
        pytest.skip(str(refusal))
