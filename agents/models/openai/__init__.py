"""Clients for OpenAI's two APIs, and for the servers that imitate them."""
