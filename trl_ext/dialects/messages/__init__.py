"""Read the messages of a conversation, with their parts, tool calls and flags."""
