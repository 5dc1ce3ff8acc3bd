"""Turn spans or masks into ids and labels, fitted to length."""
