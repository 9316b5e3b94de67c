"""Turns a type's name, as a model wrote it, into something that a value can be checked against."""

import ast
import functools
import typing
from typing import Any

try:
    from typeguard import CollectionCheckStrategy, TypeCheckError, check_type
except ImportError:
    raise SystemExit("The planner needs typeguard: pip install 'typeguard>=4.4,<5'") from None

PLAIN = (str, bytes, int, float, bool, list, dict, tuple, set, object)
ABSTRACT = ("Any", "Optional", "Union", "Callable", "Iterable", "Iterator", "Sequence", "Mapping")
TYPES: dict[str, Any] = {kind.__name__: kind for kind in PLAIN}
TYPES |= {"List": list, "Dict": dict, "Tuple": tuple, "Set": set}
TYPES |= {name: getattr(typing, name) for name in ABSTRACT}


class KnownByName(type):
    """Stands for a class that is not imported here, or that a step has yet to define."""

    def __instancecheck__(cls, value: object) -> bool:
        return any(ancestor.__name__ == cls.__name__ for ancestor in type(value).__mro__)


@functools.cache  # so that pd.DataFrame and pandas.DataFrame are one type
def class_named(name: str) -> Any:
    return TYPES.get(name) or KnownByName(name, (), {"__module__": "builtins"})


def parse_type(name: str) -> Any:
    """Turn "dict[str, list[int]]" into that type. A model wrote it, so there is no `eval`."""
    try:
        return build(ast.parse(name.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(f"{name!r} is not a type such as str, list[int] or module.Class") from None


def build(node: ast.expr) -> Any:
    match node:
        case ast.Name(name) if name in TYPES or name[0].isupper():  # "string" is only a slip
            return class_named(name)
        case ast.Attribute(ast.Name() | ast.Attribute(), name):
            return class_named(name)
        case ast.Constant(value) if value is None or value is ...:
            return value
        case ast.Subscript(container, ast.Tuple(members)):
            return build(container)[tuple(map(build, members))]
        case ast.Subscript(container, member):
            return build(container)[build(member)]
        case ast.BinOp(left, ast.BitOr(), right):
            return build(left) | build(right)
    raise ValueError(ast.unparse(node))


def mismatch(value: object, type_name: str) -> str:
    """How the value differs from the type, or nothing."""
    every_item = CollectionCheckStrategy.ALL_ITEMS  # by default only the first is looked at
    try:
        check_type(value, parse_type(type_name), collection_check_strategy=every_item)
    except TypeCheckError as error:
        return str(error)
    return ""
