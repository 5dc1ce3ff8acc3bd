"""A batch that ranks tokenize in parts is the batch that one process tokenizes."""

from functools import cache

import numpy as np
from helpers import chat, say
from hypothesis import given
from hypothesis import strategies as st
from vocabularies import small_tokenizer, template

from trl_ext.core import RawRows, Settings
from trl_ext.dialects import ReadRows
from trl_ext.load import Origin
from trl_ext.prepare import Pipeline
from trl_ext.prepare.tokens.over_ranks import joined
from trl_ext.report import Counts

THOUGHT = say("assistant", "A", reasoning_content="Hm.")
ROWS = [
    chat("Q", "A"),
    chat("Q" * 200, "A"),
    {"messages": [say("user", "Q"), THOUGHT, say("user", "R"), THOUGHT]},  # which is unrolled
    {"messages": [say("user", "Q"), say("assistant", "A", loss_weight=0.5)]},
    {"messages": []},
]


@cache
def pipeline():
    settings = Settings(max_length=100, on_bad_rows="drop", prompt_loss_weight=0.1)
    return Pipeline(small_tokenizer(template("qwen3")), settings, ["messages"], "train", Origin())


@given(st.lists(st.sampled_from(ROWS), min_size=1, max_size=8), st.lists(st.integers(0, 8), max_size=3))
def test_the_parts_join_to_the_whole(rows, cuts):
    read = pipeline()._read(raw := RawRows(rows, 7), decodes=False)
    edges = [0, *sorted(min(cut, len(rows)) for cut in cuts), len(rows)]
    parts = [
        pipeline()._label(ReadRows(RawRows(rows[a:b], 7 + a), read.rows[a:b]))
        for a, b in zip(edges, edges[1:], strict=False)
    ]
    (whole, counts), found = pipeline()._label(read), joined(raw, [part for part, _ in parts])
    assert sum((each for _, each in parts), Counts()) == counts
    np.testing.assert_equal(
        found._replace(examples=vars(found.examples)), whole._replace(examples=vars(whole.examples))
    )
