"""The manual says what to do about each exception that greenroom exports, and about no other."""

import builtins
import importlib
import re

from test_exports import PUBLIC, ROOT


def test_the_page_of_errors_has_exactly_the_exported_exceptions():
    modules = map(importlib.import_module, PUBLIC)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    exported = {
        name for name, each in public.items() if isinstance(each, type) and issubclass(each, BaseException)
    }
    named = set(re.findall(r"`([A-Z]\w+)`", (ROOT / "docs/operating/errors.md").read_text("utf-8")))
    assert "StoreError" in exported
    assert exported - named == set()
    assert named - public.keys() - vars(builtins).keys() == set()
