"""The agents as Harbor starts them: our entry and its peer, under the same rules."""

import asyncio
import importlib
import os
import re
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

from harbor.agents.base import BaseAgent
from harbor.agents.installed.base import ApiError, NonZeroAgentExitCodeError
from harbor.agents.installed.mini_swe_agent import MiniSweAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from lesson_kit.programs import contest_command
from lesson_kit.trajectory import read_trajectory

from agent import AgentError
from evaluation.plan import SECONDS, check_endpoint
from evaluation.trials import PATCH, PRINTED, TRAJECTORY

PYTHON = "/opt/miniconda3/bin/python"  # in SWE-bench's images, a bare `python` may be 3.6
TESTBED = "/opt/miniconda3/envs/testbed/bin"  # the task's own Python
PACKAGES = ("httpx", "httpcore", "h11", "certifi", "idna")  # pure Python, so a copy works anywhere
LOGS = "/logs/agent"  # Harbor brings this folder back
# Some of Harbor's tasks end with their id, which is the number of the pull request with the fix.
FOOTER = re.compile(r"\n---\s+(\*\*(Repo|Version|Base commit|Instance ID):\*\* .*\s*)+\Z")
# Every file as a git tree, by way of a spare index. Some images start with changed files.
SNAPSHOT = """cd /testbed && export GIT_INDEX_FILE=$(mktemp) && cp -p .git/index $GIT_INDEX_FILE &&
git add --all && git write-tree"""


class UnderContestRules(BaseAgent):
    """Give the agent the bare issue and the contest's time, and save the patch that it leaves."""

    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        await must(environment, f"{SNAPSHOT} >{LOGS}/first-tree.txt")
        started = time.monotonic()
        try:
            await self.work(FOOTER.sub("", instruction), environment, context)
        except NonZeroAgentExitCodeError:
            # An agent that watches the clock stops a little before the limit.
            is_late = time.monotonic() - started >= 0.9 * SECONDS
            # Without a trajectory of ours, only a new request shows that the server is down.
            try:
                await asyncio.to_thread(check_endpoint)
            except AgentError as error:
                raise ApiError(str(error)) from None
            if is_late:
                raise TimeoutError from None
            raise
        finally:
            trees = f'"$(cat {LOGS}/first-tree.txt)" "$({SNAPSHOT})"'
            diff = f"git -C /testbed diff --binary {trees} >{LOGS}/{PATCH}"
            await environment.exec(f"{diff} || rm {LOGS}/{PATCH}")  # a failure is no empty patch

    async def work(self, issue: str, environment: BaseEnvironment, context: AgentContext) -> None:
        raise NotImplementedError


class Entry(UnderContestRules):
    """The run's copy of the agent, started from agent.json with the flags that it knows."""

    usage = ""  # what its --help prints

    @staticmethod
    def name() -> str:
        return "one-file-agent"

    def version(self) -> None:
        return None

    async def setup(self, environment: BaseEnvironment) -> None:
        await must(environment, "mkdir -p /task " + " ".join(f"/agent/{p}" for p in PACKAGES))
        await environment.upload_file(self.logs_dir.parents[1] / "agent.py", "/agent/agent.py")
        for package in PACKAGES:  # Python looks beside the script first
            folder = Path(str(importlib.import_module(package).__file__)).parent
            await environment.upload_dir(folder, f"/agent/{package}")
        self.usage = await must(environment, f"{PYTHON} /agent/agent.py --help")

    async def work(self, issue: str, environment: BaseEnvironment, context: AgentContext) -> None:
        await upload_text(environment, issue, "/task/TASK.md")
        _, *words = contest_command(self.usage, {}, f"--trajectory={LOGS}/{TRAJECTORY}")
        has_trajectory = "--trajectory" in self.usage
        log = f"{LOGS}/{'output.txt' if has_trajectory else PRINTED}"
        settings = {name: os.getenv(name, "") for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY")}
        settings["OPENAI_MODEL"] = self.model_name.removeprefix("openai/")
        command = f"{shlex.join([PYTHON, '-u', *words])} >{log} 2>&1"
        done = await environment.exec(await confined(environment, command, settings))
        if done.return_code == 0 or (done.return_code == 1 and has_trajectory):
            return  # The trajectory says how the run ended.
        last_line = await must(environment, f"tail -n 1 {log}")
        if done.return_code == 2:
            raise RuntimeError(f"The agent refused to start: {last_line}")
        if done.return_code == 1 and last_line.startswith("error: "):
            # It gave up on the server. If it was the time instead, `run` sees that by the clock.
            raise ApiError(last_line)
        raise NonZeroAgentExitCodeError(f"Exit status {done.return_code}: {last_line}")

    def populate_context_post_run(self, context: AgentContext) -> None:
        tokens = read_trajectory(self.logs_dir / TRAJECTORY).tokens
        context.n_input_tokens, context.n_cache_tokens, context.n_output_tokens = tokens


class Peer(UnderContestRules, MiniSweAgent):
    """Harbor's mini-swe-agent, with the request options and the Python of our entry."""

    work = MiniSweAgent.run

    def __init__(self, **settings: Any) -> None:
        # LiteLLM drops an option that it does not know a model to have, except from extra_body.
        options = {"max_tokens": 4096, "temperature": 0.2, "reasoning_effort": "high"}
        config = {"model": {"model_kwargs": {"extra_body": options}}}
        super().__init__(**{"config": config} | settings)

    async def exec_as_agent(
        self,
        environment: BaseEnvironment,
        command: str,
        env: dict[str, str] | None = None,
        **options: Any,
    ) -> Any:
        if env:  # only the installation goes without
            command = await confined(environment, f"PATH={TESTBED}:$PATH; {command}", env)
        return await super().exec_as_agent(environment, command, **options)


async def confined(environment: BaseEnvironment, command: str, variables: dict[str, str]) -> str:
    """The command with its variables and the time limit. The variables travel in a file, since
    Harbor would put them on Docker's command line, where `ps` shows the key to everyone."""
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    await upload_text(environment, exports, "/tmp/variables")
    limited = f"timeout -s KILL {SECONDS} bash -o pipefail -c {shlex.quote(command)}"
    return f". /tmp/variables && rm /tmp/variables && cd /testbed && {limited}"


async def upload_text(environment: BaseEnvironment, text: str, path: str) -> None:
    with tempfile.NamedTemporaryFile() as file:  # only its owner may read it
        Path(file.name).write_bytes(text.encode())
        await environment.upload_file(file.name, path)


async def must(environment: BaseEnvironment, command: str) -> str:
    """Run a command of the harness's own, whose failure is not the agent's."""
    done = await environment.exec(command)
    if done.return_code:
        raise RuntimeError(f"`{command}` failed: {done.stdout or ''}{done.stderr or ''}")
    return str(done.stdout or "")
