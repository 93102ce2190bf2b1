"""Runs today's models on a record, with none of its effects."""
