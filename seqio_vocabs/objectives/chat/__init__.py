"""Conversations: their messages, the chat template, and the loss mask."""
