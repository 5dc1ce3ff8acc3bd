"""Plan packs from lengths, and build them as Arrow tables."""
