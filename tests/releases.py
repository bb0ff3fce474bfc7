"""Skip a test whose feature needs a newer library than the installed one, and say which."""

import importlib

import pytest

from blurr_mp.model.needs import FIRST_EXPORTS, Need, need_of_export


def skip_without(need):
    """A mark. A `Need` looks only at the libraries that are in use, so they are imported first."""
    for name in need.versions:
        importlib.import_module(name)
    old = need.too_old()
    reason = "needs " + " and ".join(f"{name} {need.versions[name]}" for name in old)
    return pytest.mark.skipif(bool(old), reason=reason)


def needs(**versions):
    """A mark for a test that uses something which these releases brought, such as a family of models."""
    return skip_without(Need("This test", versions, otherwise=""))


opens_released_exports = skip_without(need_of_export(FIRST_EXPORTS))
