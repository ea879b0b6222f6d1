"""Conversation rendering, and encoding as token ids with a loss mask."""
