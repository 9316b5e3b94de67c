"""Lesson 3: plan and execute. A long task without a long context: typed steps, each run afresh."""

from contextlib import closing, suppress
from dataclasses import dataclass, field

from code_act import code_act
from lesson_kit.code_act.flags import add_code_flags, code_client, confirmed_runner
from lesson_kit.code_act.replies import CodeClient
from lesson_kit.code_act.runner import Runner
from lesson_kit.common import connect, launch, parser_for, say, show
from lesson_kit.planner.plan import RESPONSE_FORMAT, NoPlan, Step, ask_for_steps, to_json

from agent import AgentError, Client

STEP_TURNS = 10  # a step that needs more is too large
MAX_RUNS = 25  # steps tried in all, since rewriting and splitting could go on for ever
SUMMARY_LENGTH = 500
TOO_LARGE = "TOO LARGE"
STEP_PROMPT = """{progress}

Do only this step: {step.goal}
Python variables that are set already, whose values you must never retype: {inputs}
Python variables that you must set: {outputs}
Keep your answer to two sentences. If it is too much for one step, say {too_large} and why."""
NOT_FINISHED = "The step is not finished. Mend this in a ```python block:"
REPLAN_PROMPT = """{progress}

Variables that exist: {known}
Remaining plan: {plan}
{request}"""
REWRITE = "Send the remaining plan: as it is, or rewritten for what we now know. Empty if done."
SPLIT = "Its first step proved too large ({reason}). Send the plan with that step split up."


class StepTooLarge(Exception):
    """The model said so, or ran out of turns."""


@dataclass
class Planner:
    task: str
    plan_client: Client
    step_client: CodeClient
    runner: Runner
    known: dict[str, str] = field(default_factory=dict)
    summaries: list[str] = field(default_factory=list)

    def run(self) -> str:
        steps = ask_for_steps(self.plan_client, self.progress(), {}, fewest=1)
        for _ in range(MAX_RUNS):
            show("notice", f"Step {len(self.summaries) + 1}: {steps[0].goal}")
            try:
                answer = self.run_step(steps[0])
            except StepTooLarge as reason:
                steps = self.replan(steps, SPLIT.format(reason=reason), fewest=2)
                continue
            done, *steps = steps
            self.known |= done.outputs
            self.summaries.append(f"- {done.goal}: {answer[:SUMMARY_LENGTH]}")
            if steps:
                with suppress(NoPlan):  # the plan we have is still valid
                    steps = self.replan(steps, REWRITE, fewest=0)
            if not steps:
                return answer
        raise AgentError(f"The plan was not finished after {MAX_RUNS} steps.")

    def progress(self) -> str:
        return "\n".join([f"Task: {self.task}", "Done so far:", *(self.summaries or ["nothing"])])

    def replan(self, steps: list[Step], request: str, fewest: int) -> list[Step]:
        prompt = REPLAN_PROMPT.format(
            progress=self.progress(), known=self.known, plan=to_json(steps), request=request
        )
        rewritten = ask_for_steps(self.plan_client, prompt, self.known, fewest)
        if rewritten != steps:
            show("notice", f"The remaining plan is now: {[step.goal for step in rewritten]}")
        return rewritten

    def run_step(self, step: Step) -> str:
        """A new conversation and a new namespace, which holds nothing but the step's inputs."""

        def check_outputs(answer: str) -> str:
            if TOO_LARGE in answer:
                raise StepTooLarge(answer[:SUMMARY_LENGTH])
            problems = self.runner.python(self.call_in_worker("save", step.outputs))
            return problems and f"{NOT_FINISHED}\n{problems}"

        prompt = STEP_PROMPT.format(
            progress=self.progress(),
            step=step,
            inputs=step.inputs or "none",
            outputs=step.outputs or "none",
            too_large=TOO_LARGE,
        )
        if losses := self.runner.start_afresh(self.call_in_worker("load", list(step.inputs))):
            prompt += f"\n{losses}"
        result = code_act(prompt, self.step_client, self.runner, check_outputs, STEP_TURNS)
        if not result.ok:
            raise StepTooLarge(result.answer)
        return result.answer

    def call_in_worker(self, function: str, names: object) -> str:
        """A call into typed_variables.py that binds no name. `repr` keeps the arguments data."""
        module = "__import__('lesson_kit.planner.typed_variables').planner.typed_variables"
        return f"{module}.{function}(globals(), {names!r}, {str(self.runner.scratch)!r})"


def main(arguments: list[str] | None = None) -> int:
    parser = parser_for(__doc__, "a task of several steps")
    parser.add_argument("--planner-model", default="", help="writes the plans (OPENAI_MODEL)")
    add_code_flags(parser)
    flags = parser.parse_args(arguments)

    step_client = code_client(flags)
    plan_client = connect(flags, flags.planner_model, response_format=RESPONSE_FORMAT)
    with closing(confirmed_runner(flags)) as runner:
        say(Planner(flags.task, plan_client, step_client, runner).run())
    return 0


if __name__ == "__main__":
    launch(main)
