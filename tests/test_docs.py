"""The manual's links lead somewhere, and its programs and its sample run are true."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from scripted import call, edit
from support import ROOT, run, write_files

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


def test_the_readmes_run_is_what_the_screen_shows(server, repo, tmp_path):
    """The model's replies are played again. Only figures, ids and folders may differ."""
    block = re.search(r"(?s)```console\n\$ (.*?) \.\.\.\n(.*?)```", PAGES[0].read_text())
    _, program, *flags = shlex.split(block[1].replace("/tmp/calc", str(repo.path)))
    answer = "So.\nThe issue is resolved in the calc.py file. It adds.\nDONE"
    server.play(edit("return a - b", "return a + b", "./calc.py"), answer)
    done = run(program, *flags, "--model", "smollm3")
    screen = (done.stderr + done.stdout).replace(str(repo.path), "/tmp/calc")
    screen = screen.replace(str(tmp_path / "tmp"), "/tmp").replace(sys.executable, "/bin/python")

    def without_figures(text):
        return re.sub(r"[0-9a-f]{8}|\d+(\.\d)?", "N", text)

    pattern = ".*".join(map(re.escape, without_figures(block[2]).split("...")))
    assert re.fullmatch(pattern, without_figures(screen), re.DOTALL), screen


@pytest.mark.parametrize("line", re.findall(r"(?m)^python3 .*", PAGES[0].read_text()))
def test_a_set_up_line_names_the_python_it_needs_and_leaves_nothing_behind(tmp_path, line):
    write_files(tmp_path, {"old/sitecustomize.py": "import sys; sys.version_info = (3, 9, 6)"})
    write_files(tmp_path, {"old/python3": f'#!/bin/sh\nexec {sys.executable} "$@"'})
    env = {"PATH": f"{tmp_path}/old:{os.defpath}", "PYTHONPATH": f"{tmp_path}/old"}
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "3.10" in done.stderr and not (tmp_path / ".venv").exists()
