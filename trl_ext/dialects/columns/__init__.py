"""Read the columns that any dialect may have beside its conversation."""
