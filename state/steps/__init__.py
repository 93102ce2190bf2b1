"""Calls whose results are recorded, and read back instead of being made again."""
