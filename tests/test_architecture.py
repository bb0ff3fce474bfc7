"""Imports point down, only the top layers know fastai, and the logic names no kind of device."""

import ast
import re
from pathlib import Path

import pytest

import blurr_mp

ROOT = Path(blurr_mp.__file__).parent
LAYERS = [{"errors"}, {"model"}, {"step"}, {"objectives"}, {"planning"}, {"engines"}, {"data"}, {"tasks"}, {"learner"}]
LAYERS += [{"all", "legacy", "local"}, {"compat", "cli"}, {"__main__"}]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py") if path.stem not in ("__init__", "_modidx"))


def imports(module):
    package = ["blurr_mp", *module.parent.parts]
    for node in ast.walk(ast.parse((ROOT / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_module_keeps_to_its_layer(module):
    own = module.with_suffix("").parts[0]
    for top, second, *_ in ([*parts, ""] for parts in imports(module)):
        if top == "blurr_mp" and second not in (own, "__version__"):
            assert LEVEL[second] < LEVEL[own], f"{module} imports {second}"
        assert top not in ("fastai", "fastcore") or LEVEL[own] >= LEVEL["data"], f"{module} imports {top}"
    assert not re.search(r"vgpu|torch\.cuda|[\"']cuda[\"']", (ROOT / module).read_text())
