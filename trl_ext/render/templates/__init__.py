"""Render a chat template, and learn what it writes."""
