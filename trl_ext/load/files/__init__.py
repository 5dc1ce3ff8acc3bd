"""Read the records of each file format."""
