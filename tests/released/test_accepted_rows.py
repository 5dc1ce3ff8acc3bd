"""A checkpoint of rules 2 resumes with the option that now accepts what it trained unasked."""

import json
from pathlib import Path

import pytest
from helpers import numbered_chats, trainer

from trl_ext import DataError
from trl_ext.errors import DataWarning

CHECKPOINT = "out/checkpoint-1"


@pytest.mark.parametrize("option", [{"on_unrendered": "omit"}, {"overlong_strategy": "split_turns"}], ids=str)
def test_only_a_checkpoint_of_older_rules_may_be_given_the_option(option):
    rows = numbered_chats(4)
    trainer(rows, max_steps=1, save_strategy="steps", save_steps=1).train()
    with pytest.raises(DataError, match=f"{next(iter(option))} was"):
        trainer(rows, max_steps=2, **option).train(CHECKPOINT)
    file = Path(CHECKPOINT, "trl_ext_state.json")
    state = json.loads(file.read_text())
    state["identity"]["rules"] = 2
    file.write_text(json.dumps(state))
    with pytest.warns(DataWarning, match="is from an earlier release"):
        assert trainer(rows, max_steps=2, **option).train(CHECKPOINT).global_step == 2
