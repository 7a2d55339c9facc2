"""pyproject.toml names what the source imports, and admits the versions that are tested."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from octavo.install import require_worker_extra
from octavo_core.errors import StartupError
from tests.install.requirements import PYPROJECT, declared, oldest, pinned
from tests.support.programs import ROOT

PACKAGES = PYPROJECT["tool"]["importlinter"]["root_packages"]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_imported_package_is_declared():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    modules = {name.partition(".")[0] for path in paths for name in imported_modules(path)}
    foreign = modules - set(PACKAGES) - sys.stdlib_module_names
    assert "pydantic" in foreign
    # The gpu extra is not installed here, so it cannot say what it provides.
    providers = {"fla": ["fla-core"], **packages_distributions()}
    gpu = PYPROJECT["project"]["optional-dependencies"]["gpu"]
    names = {*declared(), *(Requirement(each).name for each in gpu)}
    assert not {
        module
        for module in foreign
        if names.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    }


def test_every_requirement_admits_its_oldest_and_its_tested_version():
    tested = pinned()
    for name, requirement in declared().items():
        assert oldest(requirement) in requirement.specifier
        assert tested[name] in requirement.specifier, name


def test_any_missing_package_of_the_worker_extra_is_named_with_the_extra(monkeypatch):
    require_worker_extra()
    extra = {
        Requirement(each).name for each in PYPROJECT["project"]["optional-dependencies"]["worker"]
    }
    for name in extra - {"sentencepiece", "triton"}:  # only some tokenizers, and only a GPU
        module = {"pillow": "PIL"}.get(name, name.replace("-", "_"))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module, None)
            with pytest.raises(StartupError, match=rf"needs {module}; .*\[worker\]"):
                require_worker_extra()
