"""The manual's links lead somewhere, and its programs run."""

import re

import pytest
from scripted import call
from support import ROOT, run

PAGES = [ROOT / "README.md", *ROOT.glob("examples/**/README.md"), ROOT / "tests/README.md"]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert links
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (name, anchor)


@pytest.mark.parametrize(
    ("page", "step"),
    [("README.md", call("count_lines", path="README.md")), ("examples/README.md", call("today"))],
)
def test_a_pages_program_calls_its_tool(server, tmp_path, monkeypatch, page, step):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'examples'}")
    program = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())[0]
    (tmp_path / "mine.py").write_text(program)
    server.play(step, "The answer.")
    assert run(tmp_path / "mine.py", cwd=ROOT).stdout == "The answer.\n"
    assert server.told(1)[0].isdigit()
