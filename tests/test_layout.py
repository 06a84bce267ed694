"""The import order of docs/architecture.md, and who may know what."""

import ast
import re
from collections import Counter

import pytest

from tests.support.runner import ROOT

# A package may import those on later lines, and none on its own line.
LAYERS = [
    {"__main__"},
    {"cli", "schema", "testing"},
    {"ops", "sandbox"},
    {"maintenance"},
    {"saga"},
    {"outbox", "inbox"},
    {"runtime"},
    {"formats"},
    {"kafka"},
    {"__init__", "idempotency"},
    {"emitter"},
    {"postgres", "event"},
    {"config"},
    {"errors"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = {path.relative_to(ROOT / "relay"): path.read_text() for path in (ROOT / "relay").rglob("*.py")}


def package_of(path):
    return path.parts[0].removesuffix(".py")


def imported_packages(source):
    """Also those imported inside a function."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, package, *_ in (f"{name}.".split(".") for name in names):
            if top == "relay":
                yield package if package in RANK else "__init__"


def against_the_order(package, source):
    return {other for other in imported_packages(source) if other != package and RANK[other] <= RANK[package]}


def test_imports_run_one_way():
    found = {str(path): against_the_order(package_of(path), source) for path, source in SOURCES.items()}
    assert {path: others for path, others in found.items() if others} == {}


@pytest.mark.parametrize(
    "source",
    ["import relay.cli", "from relay import inbox", "def f():\n    from relay.ops.status import Status"],
)
def test_an_import_against_the_order_is_found(source):
    assert against_the_order("outbox", source)


@pytest.mark.parametrize(
    ("knowledge", "owners"),
    [
        (
            r'"outbox/(?!pins|emit|mapping)\w+"|outbox\.(queries|begin)\b|\.fragments\b',
            ("outbox/store/",),
        ),
        (r"\.after_publish\b(?! = )", ("outbox/store/", "ops/doctor/proposal.py")),
        (r"\bRoundProducer\b|import .*\bProducer\b", ("outbox/delivery/",)),
    ],
)
def test_only_its_owner_knows(knowledge, owners):
    knowers = [str(path) for path, source in SOURCES.items() if re.search(knowledge, source)]
    assert knowers
    assert [path for path in knowers if not path.startswith(owners)] == []


def classes():
    for path, source in SOURCES.items():
        yield from ((path, node) for node in ast.parse(source).body if isinstance(node, ast.ClassDef))


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_module_and_class_says_what_it_is_for():
    silent = [str(path) for path, source in SOURCES.items() if not ast.get_docstring(ast.parse(source))]
    assert silent + [f"{path}: {node.name}" for path, node in classes() if not ast.get_docstring(node)] == []
