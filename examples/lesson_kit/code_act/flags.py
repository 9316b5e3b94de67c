"""The flags of a lesson that runs a model's code, and the user's consent."""

import argparse
from pathlib import Path

from agent import AgentError, confirm, positive
from lesson_kit.code_act.replies import CodeClient
from lesson_kit.code_act.runner import Runner
from lesson_kit.common import PATIENCE, clients, show


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workspace", type=Path, default=Path(), help="default: this folder")
    parser.add_argument("--timeout", type=positive, default=60, help="seconds for a block (60)")
    parser.add_argument("--yes", action="store_true", help="do not ask before running code")


def code_client(flags: argparse.Namespace) -> CodeClient:
    client = CodeClient.from_env(options=dict(flags.option), patience=PATIENCE, on_event=show)
    assert isinstance(client, CodeClient)
    clients.append(client)
    return client


def confirmed_runner(flags: argparse.Namespace) -> Runner:
    if not flags.workspace.is_dir():
        raise AgentError(f"No such workspace: {flags.workspace}")
    if not (flags.yes or confirm(flags.workspace)):
        raise AgentError("Nothing was run.")
    return Runner(flags.workspace, flags.timeout)
