"""The manual's links lead somewhere, every page is in the index, and every glossary entry is in use."""

import re
from collections import Counter

import pytest

from tests.support.runner import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings. A repeated heading gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def links(page):
    """Each relative link and image, as the file that it names and its anchor."""
    for target in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        f"{file.name}#{anchor}" if anchor else file.name
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The sink's `[log]`\n```\n# comment\n[code](skipped.md)\n```\n"
        "[a](#the-sinks-log) [`b`](page.md#comment) [c](gone.md) [d](https://example.com/x)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {file for file, _ in links(index)}
    assert [page.name for page in DOCS.rglob("*.md") if page not in listed | {index}] == []
    assert index in {file for file, _ in links(ROOT / "README.md")}


def test_every_glossary_entry_is_linked_from_another_page():
    glossary = DOCS / "glossary.md"
    terms = {
        term.lower().replace(" ", "-") for term in re.findall(r"^### (.+)", prose(glossary), re.MULTILINE)
    }
    linked = {
        anchor for page in PAGES if page != glossary for file, anchor in links(page) if file == glossary
    }
    assert terms
    assert terms - linked == set()
