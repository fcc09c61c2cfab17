"""Runs every TOML and Python block of the manual, a page at a time, as a reader who follows it from the top would."""

import re
import sys
from pathlib import Path

import pytest

import lossdsl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def page_id(page):
    return page.name


def blocks_of(page):
    """Each block's language and text, and the file that its first line names, if it does."""
    for language, text in BLOCK.findall(page.read_text()):
        named = re.match(r"# ([\w/.-]+\.(?:py|toml))\n", text)
        yield language, text, named and Path(named[1])


RUNNABLE = [page for page in PAGES if any(language in ("toml", "python") for language, _, _ in blocks_of(page))]


@pytest.mark.parametrize("page", RUNNABLE, ids=page_id)
def test_every_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    blocks, namespace = list(blocks_of(page)), {"__name__": "page"}
    for _, text, file in blocks:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    for number, (language, text, file) in enumerate(blocks, 1):
        if language == "python":
            exec(compile(text, f"{page.name}, block {number}", "exec"), namespace)
        elif language == "toml" and not (file and file.parts[0] == "envs"):  # those load through their spec
            file = file or Path(f"block-{number}.toml")
            file.write_text(text)
            assert lossdsl.load(file).term_names


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
