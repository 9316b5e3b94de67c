"""Real repositories and real processes for the tests."""

import os
import pty
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from scripted import bash

ROOT = Path(__file__).resolve().parent.parent
BUGGY = "def add(a, b):\n    return a - b\n"
FIXED = "def add(a, b):\n    return a + b\n"
FIX = bash(f"printf '{FIXED}' > calc.py")
STOP = bash("kill -TERM $PPID; sleep 9")  # cuts a run short
BREAK = bash("echo 'def broken(' >> calc.py")
REVERT = bash("git show HEAD:./calc.py > calc.py")
LITTER = bash(r"mkdir -p a/tests; echo > a/tests/t.py; printf '\0' > out.png; echo > a/latest.py")


class Repository:
    """A git repository with one bug."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.git("init", "-q")
        self.commit({"calc.py": BUGGY})

    def git(self, *arguments):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output([*command, *arguments], cwd=self.path, text=True)

    def write(self, files):
        write_files(self.path, files)

    def commit(self, files, message="Add files"):
        self.write(files)
        self.git("add", "-A")
        self.git("commit", "-qm", message)

    def read(self, name):
        return (self.path / name).read_text()


def contents_of(folder):
    """The bytes of every file below the folder, and where every link leads."""
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def undo(result, flags=""):
    """Paste the run's undo into a shell."""
    assert result.undo
    command = f"{result.undo} {flags}"
    return subprocess.run(command, shell=True, cwd="/", capture_output=True, text=True)


def tree_of(folder):
    """Each file, link and folder with its mode, but for what the undo has moved out."""
    contents = contents_of(folder)
    names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    return {
        name: (contents.get(name), (folder / name).lstat().st_mode)
        for name in names
        if not name.startswith(".undone") and "__pycache__" not in name
    }


def moved_out(folder):
    """The files that undos have moved out of this workspace."""
    places = (folder / ".undone").glob("*-*")
    return {name: data for place in places for name, data in contents_of(place).items()}


def saving(repo, files, step):
    """The user saves these files while the model thinks of this step."""
    return lambda request: repo.write(files) or step


def kept(notices, part):
    """The files in one part of the undo's folder, which the closing lines must have named."""
    folder = re.search(r"/\S*/undo-\w+", "\n".join(notices))
    return contents_of(Path(folder[0], part)) if folder else {}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


def command_for(program, *arguments):
    return [sys.executable, str(ROOT / program), *map(str, arguments)]


def run(program, *arguments, **options):
    """Run one of the project's programs without a terminal. It may fail, but never crash."""
    if "stdin" not in options:
        options.setdefault("input", "")
    command = command_for(program, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert "\nTraceback (most recent call last)" not in "\n" + done.stderr, done.stderr
    return done


def run_on_terminal(program, *arguments, typed, **options):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed.encode())
        return run(program, *arguments, stdin=terminal, **options)
    finally:
        os.close(keyboard)
        os.close(terminal)


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{int(pid)}/stat").read_text()
    except OSError:
        return sys.platform == "linux" or not subprocess.getoutput(f"ps -o pid= -p {int(pid)}")
