"""Helpers that know nothing of actors: event loops, threads, loggers and optional imports."""
