"""Fingerprints of functions, taken from source text without running it."""

from __future__ import annotations

import ast
import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import Reader
from markertrace.runtime_patches.builds.releases import HOOKS, Function, Hook

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


def parse(source: bytes, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refused(f"{path} is not Python that this interpreter can read: {error}.") from None


def hooked_functions(read: Reader, hooks: Sequence[Hook] = HOOKS) -> dict[str, Function]:
    """Each of these functions that the build has, by name."""
    found = {}
    for file in dict.fromkeys(hook.file for hook in hooks):
        module = parse(read(file) or b"", file)
        for hook in hooks:
            if hook.file == file and (function := _measure(module, hook.name)):
                found[hook.name] = function
    return found


def _measure(module: ast.Module, dotted: str) -> Function | None:
    """The function `name` or `Class.name`, or None if the module does not define it."""
    owner, _, name = dotted.rpartition(".")
    scope = module.body
    if owner:
        classes = [node for node in scope if isinstance(node, ast.ClassDef) and node.name == owner]
        scope = classes[-1].body if classes else []
    # A later definition or assignment replaces the function, so every statement that binds it is part of it.
    bindings = [node for node in scope if _binds(node, name)]
    if owner:
        bindings += [node for node in module.body if _binds(node, dotted)]
    definitions = [node for node in bindings if isinstance(node, _Definition)]
    if not definitions:
        return None
    text = json.dumps([_canonical(node) for node in bindings])
    return Function(hashlib.sha256(text.encode()).hexdigest(), tuple(_parameters(definitions[-1].args)))


def _binds(node: ast.AST, name: str) -> bool:
    """Whether a statement defines, imports or assigns `name`."""
    if isinstance(node, _Definition | ast.ClassDef):
        return node.name == name
    if isinstance(node, ast.alias):
        return (node.asname or node.name) == name
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node) == name
    return any(_binds(child, name) for child in ast.iter_child_nodes(node))


def _parameters(arguments: ast.arguments) -> Iterator[str]:
    for argument in [*arguments.posonlyargs, *arguments.args]:
        # Triton compiles a constexpr into the kernel, so it is part of how the kernel is called.
        constant = argument.annotation is not None and ast.unparse(argument.annotation).endswith("constexpr")
        yield f"{argument.arg}: constexpr" if constant else argument.arg
    if arguments.vararg or arguments.kwonlyargs:
        yield f"*{arguments.vararg.arg if arguments.vararg else ''}"
    yield from (argument.arg for argument in arguments.kwonlyargs)
    if arguments.kwarg:
        yield f"**{arguments.kwarg.arg}"


def _canonical(node: object) -> object:
    """A syntax tree as plain data, less docstrings and empty fields. `ast.dump` changes with each Python."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", _f_string_parts(node)]
    if isinstance(node, ast.AST):
        fields = {name: _canonical(value) for name, value in sorted(ast.iter_fields(node))}
        return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _f_string_parts(node: ast.JoinedStr) -> list[object]:
    """An f-string as text and fields by turns. Python 3.12 splits its text in other places than 3.11 and 3.13."""
    parts: list[object] = [""]
    for value in node.values:
        if isinstance(value, ast.Constant):
            parts[-1] = f"{parts[-1]}{value.value!s}"
        else:
            parts += [_canonical(value), ""]
    return parts
