"""How much memory a pass takes, and how to cut and recompute so that it fits."""
