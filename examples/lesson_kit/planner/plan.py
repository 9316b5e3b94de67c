"""What a plan is, and how to get a valid one out of a model."""

import json
import keyword
from dataclasses import asdict, dataclass

from agent import Agent, AgentError, Client
from lesson_kit.common import json_objects
from lesson_kit.planner.type_names import parse_type

MAX_STEPS = 10
MAX_TRIES = 4
SYSTEM = f"""You plan work for an agent that writes Python and bash. Each step starts with no \
memory but its input variables and short summaries of earlier steps. Reply with JSON only. \
Inputs and outputs map a variable's name to its type, as in this plan for another task:
{{"steps": [{{"goal": "Read the prices", "inputs": {{}}, "outputs": {{"prices": "list[float]"}}}}, \
{{"goal": "Add them up", "inputs": {{"prices": "list[float]"}}, "outputs": {{"total": "float"}}}}]}}
Use at most {MAX_STEPS} steps. Every input is the output of an earlier step. Types are Python's, \
such as str, dict[str, list[int]], or any class with its module: httpx.Client, pandas.DataFrame."""

VARIABLES = {"type": "object", "additionalProperties": {"type": "string"}}
STEP = {
    "type": "object",
    "properties": {"goal": {"type": "string"}, "inputs": VARIABLES, "outputs": VARIABLES},
    "required": ["goal", "inputs", "outputs"],
}
PLAN = {
    "type": "object",
    "properties": {"steps": {"type": "array", "items": STEP, "maxItems": MAX_STEPS}},
    "required": ["steps"],
}
# The client drops this option if the server refuses it, so the prompt shows the form as well.
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "plan", "schema": PLAN}}


class NoPlan(AgentError):
    """The model could not write a valid plan."""


@dataclass
class Step:
    goal: str
    inputs: dict[str, str]  # a variable's name, and the name of its type
    outputs: dict[str, str]


def to_json(steps: list[Step]) -> str:
    return json.dumps({"steps": [asdict(step) for step in steps]}, ensure_ascii=False)


def parse_steps(reply: str) -> list[Step]:
    for found in json_objects(reply):
        if isinstance(found.get("steps"), list):
            return [parse_step(item) for item in found["steps"]]
    raise ValueError('the reply needs valid JSON with a list named "steps"')


def parse_step(item: object) -> Step:
    if isinstance(item, dict):
        item = {"inputs": {}, "outputs": {}} | item
    match item:
        case {"goal": str(goal), "inputs": dict(inputs), "outputs": dict(outputs)} if goal:
            for name, type_name in [*inputs.items(), *outputs.items()]:
                if not name.isidentifier() or keyword.iskeyword(name):
                    raise ValueError(f"{name!r} is no name for a variable")
                parse_type(type_name if isinstance(type_name, str) else "?")
            return Step(goal, inputs, outputs)
    raise ValueError(f"a step needs a goal, inputs and outputs: {item}")


def check_flow(steps: list[Step], known: dict[str, str]) -> None:
    """Every input must be there, with its declared type, by the time its step starts."""
    if len(steps) > MAX_STEPS:
        raise ValueError(f"the plan would have over {MAX_STEPS} steps")
    for step in steps:
        for name, type_name in step.inputs.items():
            if name not in known or parse_type(known[name]) != parse_type(type_name):
                raise ValueError(f"no earlier step has the output {name}: {type_name}")
        known = known | step.outputs


def ask_for_steps(client: Client, request: str, known: dict[str, str], fewest: int) -> list[Step]:
    """Send the plan back with its fault until it is valid, given the `known` variables."""

    def review(reply: str) -> str:
        try:
            steps = parse_steps(reply)
            check_flow(steps, known)
        except ValueError as error:
            return f"That plan is not valid: {error}. Send it again, mended."
        return "" if len(steps) >= fewest else f"Send at least {fewest} steps."

    result = Agent(client, system=SYSTEM, review=review, max_turns=MAX_TRIES).run(request)
    if not result.ok:
        raise NoPlan(f"The model gave no valid plan in {MAX_TRIES} tries.")
    return parse_steps(result.answer)
