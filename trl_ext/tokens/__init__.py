"""Spans or masks to ids and labels, fitted to length."""

from trl_ext.tokens.encoder import Encoder, count_tokens
from trl_ext.tokens.engine import Engine
from trl_ext.tokens.examples import IGNORE, SCHEMA, labels_for
from trl_ext.tokens.fitting import Labelled, fit
from trl_ext.tokens.pretokenized import IdMarkers, label_token_rows, mask_columns
from trl_ext.tokens.token_bytes import TokenBytes, from_bytes
