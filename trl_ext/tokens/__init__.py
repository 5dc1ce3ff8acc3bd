"""Spans or masks to ids and labels, fitted to length."""

from trl_ext.tokens.duplicates import Digests, Duplicates, digests_of
from trl_ext.tokens.encoder import count_tokens
from trl_ext.tokens.engine import Engine
from trl_ext.tokens.examples import IGNORE, SCHEMA, Examples, Labelled
from trl_ext.tokens.fitting import Fitted, count_packs, fit
from trl_ext.tokens.from_texts import TextLabeller
from trl_ext.tokens.pretokenized import IdLabeller, mask_columns
from trl_ext.tokens.sources import count_sources, source_id
from trl_ext.tokens.token_bytes import TokenBytes, from_bytes
from trl_ext.tokens.weights import as_weight, read_row_weights, weigh
