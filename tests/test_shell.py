import os
import sys
import time
from contextlib import closing

import pytest
from support import eventually, has_ended, write_files

from agent import Shell

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a limit of the Linux kernel")


@pytest.fixture
def shell(repo):
    with closing(Shell(repo.path, memory_limit=400)) as shell:
        yield shell


def test_each_command_gets_a_fresh_shell(shell):
    assert shell.run("cd /; X=1; echo out; echo err >&2; exit 3") == (
        "out\nerr\n[exit status 3]",
        3,
    )
    assert shell.run('echo "$PWD [$X] $#"; cat') == (f"{shell.workspace} [] 0", 0)


def test_the_key_stays_out_and_the_locale_is_utf_8(repo, monkeypatch):
    for name in ("OPENAI_API_KEY", "LC_ALL"):
        monkeypatch.setenv(name, "private")
    with closing(Shell(repo.path)) as shell:
        assert "=private" not in shell.run("env")[0]
        assert shell.run("locale charmap")[0] == "UTF-8"


@pytest.mark.parametrize("way", ["CONDA_EXE", "PATH", "home", "venv"])
def test_the_projects_environment_is_active(repo, tmp_path, monkeypatch, way):
    root = tmp_path / ("home/miniforge3" if way in ("home", "venv") else "conda")
    write_files(
        root, {"bin/conda": "#!/bin/sh", "envs/testbed/bin/python": "#!/bin/sh\necho conda"}
    )
    if way == "venv":
        repo.write({".venv/bin/python": "#!/bin/sh\necho venv"})
    if way == "CONDA_EXE":
        monkeypatch.setenv("CONDA_EXE", f"{root}/bin/conda")
    if way == "PATH":
        monkeypatch.setenv("PATH", f"{root}/bin", prepend=":")
    with closing(Shell(repo.path)) as shell:
        assert shell.run("python")[0] == ("venv" if way == "venv" else "conda")


def test_conda_is_not_sought_in_other_folders_of_the_home(repo, tmp_path):
    write_files(tmp_path / "home/Desktop", {"envs/testbed/bin/python": "#!/bin/sh"})
    with closing(Shell(repo.path)) as shell:
        assert "Desktop" not in shell.run("echo $PATH")[0]


def test_a_background_child_outlives_its_command_but_not_the_shell(shell):
    pid, _ = shell.run("(sleep 1; echo late; touch alive; sleep 60) & echo $!")
    assert eventually((shell.workspace / "alive").exists) and not has_ended(pid.split()[0])
    shell.close()
    assert eventually(lambda: has_ended(pid.split()[0]))


def test_closing_removes_the_shells_folders(shell, tmp_path):
    shell.run("touch $TMPDIR/file")
    shell.close()
    assert not any((tmp_path / "tmp").iterdir())


@linux_only
def test_no_descriptor_outlives_its_command(shell):
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        shell.run("sleep .01 &")
    assert eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.parametrize("waiting", ["wait", "exec >&- 2>&-; wait", "yes"])
def test_a_time_out_kills_the_session_and_keeps_the_output(shell, waiting):
    output, status = shell.run(f"set -m; sleep 60 & echo $!; {waiting}", timeout=1)
    assert status != 0 and output.endswith("[killed: timed out after 1 s]")
    assert eventually(lambda: has_ended(output.split()[0]))


def test_a_command_that_timed_out_does_not_go_on(shell, monkeypatch):
    kill = os.kill
    monkeypatch.setattr(os, "kill", lambda *arguments: (kill(*arguments), time.sleep(0.05)))
    for _ in range(8):  # the order in which processes are found varies with their ids
        assert shell.run("sleep 60; touch went-on", timeout=0.1)[1] == -9
    assert not (shell.workspace / "went-on").exists()


def test_long_output_keeps_its_head_and_tail(shell):
    output, _ = shell.run(r"printf 'first\xff\n'; seq 300000; echo last")
    assert output.startswith("first\ufffd\n1\n") and output.endswith("300000\nlast")
    assert 16_000 <= len(output) < 16_200
    head, mark = output.partition("]")[0].split("\n[")
    assert str(len(head.split("\n"))) in mark


def holding(mib):
    return f"python -c 'import time; x = b\"x\" * ({mib} << 20); time.sleep(20)'"


@linux_only
def test_the_memory_limit_holds_for_the_sum_and_the_model_is_told(shell):
    assert "memory" not in shell.run(f"{holding(200)} & sleep 1")[0]
    output, _ = shell.run(f"{holding(150)} & sleep 3")
    assert "killed" in output and "400 MiB of memory" in output
    assert shell.run("true") == ("", 0)


def test_memory_that_is_only_reserved_is_free(shell):
    reserve = "import mmap, time; m = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE); time.sleep(.3)"
    assert shell.run(f"python -c '{reserve}'") == ("", 0)


@linux_only
def test_pages_that_forked_workers_share_count_once(shell):
    workers = "m.get_context('fork').Pool(3).map(time.sleep, [1] * 3)"
    job = f"import multiprocessing as m, time; x = b'x' * (150 << 20); {workers}"
    assert shell.run(f'python -c "{job}"') == ("", 0)


@linux_only
def test_the_guard_and_the_scratch_folder_outlive_its_removal(shell):
    shell.run("rm -rf $TMPDIR; sleep .2")
    output, _ = shell.run(f"touch $TMPDIR/file && {holding(350)}")
    assert "400 MiB of memory" in output


def test_colours_and_old_frames_do_not_crowd_out_a_result(shell):
    bar = r"printf '\r\033[K\033[1;32mstep %d\033[0m' $(seq 30000); echo"
    output, _ = shell.run(rf"{bar}; printf 'warning\r\n'; {bar}")
    assert "step 30000\nwarning\r\n" in output and len(output) < 60 and "\x1b" not in output


def test_a_stray_carriage_return_hides_nothing(shell):
    assert shell.run(r"printf 'a=1\r 1\r\nb=2\r 2'")[0] == "a=1\r 1\r\nb=2\r 2"


def test_a_python_that_is_killed_has_shown_what_it_printed(repo, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with closing(Shell(repo.path)) as shell:
        output, _ = shell.run("python -c 'import os; print(42); os.kill(os.getpid(), 9)'")
    assert output.startswith("42")


def test_a_process_that_starts_during_the_killing_is_killed_too(shell, monkeypatch):
    pids, kill = shell.workspace / "pids", os.kill
    starter = "until [ -e go ]; do sleep .01; done; sleep 60 & echo $! > pids; wait"
    shell.run(f"({starter}) &")

    def let_it_start_another(pid, number):
        (shell.workspace / "go").touch()
        assert eventually(lambda: pids.exists() and pids.read_text())
        kill(pid, number)

    monkeypatch.setattr(os, "kill", let_it_start_another)
    shell.close()
    assert eventually(lambda: has_ended(pids.read_text()))


@linux_only
def test_a_stranger_who_gets_the_id_of_an_old_command_is_spared(shell, monkeypatch):
    old_id, killed = shell.run("echo $$")[0], []
    with monkeypatch.context() as system:
        system.setattr(os, "listdir", lambda folder: [old_id])
        system.setattr(os, "getsid", lambda pid: pid)
        system.setattr(os, "kill", lambda pid, number: killed.append(pid))
        shell.close()
    assert killed == []
