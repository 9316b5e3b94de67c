"""Print sections of agent.py as a file of their own, with only those parts of its head they use."""

import argparse
import ast
import itertools
import re
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path

AGENT = Path(__file__).resolve().parent.parent / "agent.py"


def names_used_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def name_defined_by(statement: ast.stmt) -> str:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""


def helpers_for(code: str, head: str) -> str:
    """The head's definitions that the code uses, and those that they use in turn."""
    lines, statements = head.splitlines(keepends=True), ast.parse(head).body
    # Each statement takes along the comments and the blank lines that stand before it.
    texts = {
        name_defined_by(statement): "".join(lines[previous.end_lineno : statement.end_lineno])
        for previous, statement in itertools.pairwise(statements)
    }
    helpers = ""
    while True:
        used = names_used_in(helpers + code)
        more = "".join(text for name, text in texts.items() if name in used)
        if more == helpers:
            return helpers
        helpers = more


def imports_for(code: str, head: str) -> str:
    used = names_used_in(code) | {"annotations"}  # This one changes how Python reads type hints.
    lines = []
    for statement in ast.parse(head).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [alias for alias in statement.names if alias.name in used]
            if statement.names:
                lines.append(ast.unparse(statement))
    return "\n".join(lines)


def globals_in(scope: symtable.SymbolTable) -> set[str]:
    """The names that the code looks up when it runs. One in a type hint is not among them."""
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(globals_in, scope.get_children()))


def sections_missing_in(piece: str, sections: dict[str, str]) -> Iterator[str]:
    used = globals_in(symtable.symtable(piece, "piece.py", "exec"))
    for title, text in sections.items():
        if any(name_defined_by(statement) in used for statement in ast.parse(text).body):
            yield title


def main() -> None:
    head, *texts = re.split(r"(?m)^(?=# ==== )", AGENT.read_text(encoding="utf-8"))
    sections = {text.partition("\n")[0].strip("#= "): text for text in texts}
    parser = argparse.ArgumentParser(description=__doc__)
    listing = f"one of: {', '.join(sections)}"
    parser.add_argument("sections", nargs="+", choices=sections, metavar="SECTION", help=listing)
    wanted = parser.parse_args().sections

    code = "".join(text for title, text in sections.items() if title in wanted).rstrip()
    code = f"{helpers_for(code, head).strip()}\n\n\n{code}"
    licence = head.partition("\n")[0]
    piece = f"{licence}\n{imports_for(code, head)}\n\n{code}\n"
    sys.stdout.buffer.write(piece.encode())
    others = {title: text for title, text in sections.items() if title not in wanted}
    if missing := ", ".join(sections_missing_in(piece, others)):
        print(f"This piece also uses names from: {missing}", file=sys.stderr)


if __name__ == "__main__":
    main()
