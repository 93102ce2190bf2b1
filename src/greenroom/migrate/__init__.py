"""Rewrites programs and notebooks that import AutoGen to import greenroom."""

from ._files import Migration, find_sources, migrate_file
from ._findings import Finding

__all__ = ["Finding", "Migration", "find_sources", "migrate_file"]
