"""Choose the rows to train on and the rows to hold out."""
