"""Convert the commonest rows a table at a time. Any other row is left to its dialect's converter."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.core import list_array
from trl_ext.dialects.messages.normalize import PLAIN_ROLES
from trl_ext.dialects.shapes import Shape


def convert_plain(table: pa.Table, shape: Shape) -> dict[str, pa.Array] | None:
    """Return what `shape.convert` gives for each row, as columns, or None if a row needs more than its texts moved."""
    columns = {name: table[name].combine_chunks() for name in shape.columns if name in table.column_names}
    addition = columns.pop("input", None) if shape.name == "Alpaca" else None
    if tuple(columns) != shape.required or any(column.null_count for column in columns.values()):
        return None
    if shape.name in ("messages", "ShareGPT", "conversation"):
        return _conversations(*columns.values(), is_as_written=shape.name == "messages")
    texts = [*columns.values(), *([] if addition is None else [addition])]
    if any(
        text.type != pa.string() or pc.any(pc.match_substring_regex(text, r"^[^\w[]*\[\W*\{")).as_py() for text in texts
    ):
        return None  # a cell may spell messages
    if shape.name in ("text", "prompt/completion"):
        return columns
    if len(columns) != 2 or shape.is_preference:
        return None
    question, answer = columns.values()
    if addition is not None:
        has_more = pc.fill_null(pc.not_equal(addition, ""), False)
        question = pc.if_else(has_more, pc.binary_join_element_wise(question, addition, "\n\n"), question)
    order = np.arange(2 * len(table)).reshape(2, -1).T.ravel()
    roles = pa.array(["user", "assistant"]).take(np.tile([0, 1], len(table)))
    messages = pa.StructArray.from_arrays(
        [roles, pa.concat_arrays([question, answer]).take(order)], ["role", "content"]
    )
    return {"messages": list_array(messages, np.arange(len(table) + 1) * 2)}


def _conversations(lists: pa.Array, *, is_as_written: bool) -> dict[str, pa.Array] | None:
    if not pa.types.is_list(lists.type) or not pc.min(pc.list_value_length(lists)).as_py():
        return None
    items = lists.flatten()
    fields = dict(zip((field.name for field in items.type), items.flatten(), strict=True))
    keys = ("role", "content") if is_as_written or "role" in fields else ("from", "value")
    if fields.keys() != set(keys) or any(field.null_count for field in fields.values()):
        return None
    roles = fields[keys[0]].dictionary_encode()
    names = [PLAIN_ROLES.get(role) for role in roles.dictionary.to_pylist()]
    if None in names:
        return None
    if not is_as_written:
        items = pa.StructArray.from_arrays([pa.array(names).take(roles.indices), fields[keys[1]]], ["role", "content"])
    return {"messages": pa.ListArray.from_arrays(lists.offsets, items)}
