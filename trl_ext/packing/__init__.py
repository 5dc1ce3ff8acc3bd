"""Lengths to a plan, and a plan to Arrow tables."""

from trl_ext.packing.dataset import pack_dataset
from trl_ext.packing.plan import plan_packs
from trl_ext.packing.prefixes import distinct_tokens, plan_by_prefixes
from trl_ext.packing.stream import pack_stream
from trl_ext.packing.tables import documents_of, gather, packed_schema, plan_table
