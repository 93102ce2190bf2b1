"""Durable actors with typed state and typed calls."""
