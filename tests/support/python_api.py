"""Lists the public Python names, each with its parameters or fields.

At a release, run `python -m tests.support.python_api` to add them to the pinned list.
"""

import ast
import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests/fixtures/python-api.txt"

_SCRIPTS = ("bot.demo.trainer",)


def resolve(name):
    """The object that `MODULE:NAME` or `MODULE:CLASS.MEMBER` refers to."""
    module, _, path = name.partition(":")
    return reduce(getattr, path.split("."), import_module(module))


def parameters(value):
    """Parameter names in order, with `*` before a keyword-only one and `=` after an optional."""
    if inspect.isclass(value) and issubclass(value, BaseModel):
        fields = value.model_fields.items()
        return [f"*{name}" if each.is_required() else f"*{name}=" for name, each in fields]
    if not getattr(value, "__module__", "").startswith(("bot.", "collectors.")):
        return []
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return []
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # an exception class with no __init__ of its own
        return []
    return [
        ("*" if each.kind is each.KEYWORD_ONLY else "")
        + each.name
        + ("" if each.default is each.empty else "=")
        for each in found
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _defined_in(body):
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            yield from ((each.id, node) for each in names if isinstance(each.ctx, ast.Store))


def current():
    for path in sorted([*ROOT.glob("bot/**/*.py"), *ROOT.glob("collectors/**/*.py")]):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if module in _SCRIPTS or "._" in module:
            continue
        for name, node in _defined_in(ast.parse(path.read_text()).body):
            if name.startswith("_") or name == "log" or not hasattr(import_module(module), name):
                continue
            yield f"{module}:{name}"
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                is_method = isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
                if is_method and not member.name.startswith("_"):
                    yield f"{module}:{name}.{member.name}"


def pinned():
    """Parameters by name."""
    return {name: rest for name, *rest in map(str.split, PINNED.read_text().splitlines())}


if __name__ == "__main__":
    every = pinned() | {name: parameters(resolve(name)) for name in current()}
    PINNED.write_text("".join(f"{' '.join([name, *every[name]])}\n" for name in sorted(every)))
