"""Conversations as durable actors, on any runtime."""
