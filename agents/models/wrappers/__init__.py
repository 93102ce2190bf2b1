"""Clients that stand in front of other clients."""
