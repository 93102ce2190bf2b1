"""Agents whose tools, files and threads are on OpenAI's servers."""
