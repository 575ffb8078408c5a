"""Processes, and the messages between them. Nothing here knows about models."""
