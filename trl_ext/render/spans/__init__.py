"""Find the characters to train in a rendered chat."""
