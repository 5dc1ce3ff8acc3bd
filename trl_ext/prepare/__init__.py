"""Turn rows into what the trainer takes: tokenized, fitted to length, mixed and packed."""

from trl_ext.prepare.aliases import hidden, revealed
from trl_ext.prepare.identity import RULES, DataDigest, differences
from trl_ext.prepare.packing.dataset import pack_dataset
from trl_ext.prepare.packing.plan import plan_packs
from trl_ext.prepare.packing.prefixes import distinct_tokens
from trl_ext.prepare.packing.tables import documents_of
from trl_ext.prepare.preparation import Preparation, Prepared, prepare_dataset, steps_per_epoch, without_sources
from trl_ext.prepare.prepared_folder import write_prepared
from trl_ext.prepare.stages import Pipeline
from trl_ext.prepare.streams import PreparedStream, Stream, StreamRows
from trl_ext.prepare.tokens.encoder import count_tokens
from trl_ext.prepare.tokens.sources import source_id
