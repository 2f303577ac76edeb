"""Fingerprints of functions and the names of fields, taken from source text without running it."""

from __future__ import annotations

import ast
import hashlib
import json
import warnings
from collections.abc import Iterator

from markertrace.errors import Refused
from markertrace.runtime_patches.builds.files import Reader
from markertrace.runtime_patches.builds.needs import Hook
from markertrace.runtime_patches.builds.releases import Function

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


def parse(source: bytes, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source, path)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refused(f"{path} is not Python that this interpreter can read: {error}.") from None


class Sources:
    """A build's Python files, each parsed once."""

    def __init__(self, read: Reader) -> None:
        self.read = read
        self._modules: dict[str, ast.Module] = {}

    def has(self, file: str) -> bool:
        return self.read(file) is not None

    def function(self, hook: Hook) -> Function | None:
        return _measure(self._module(hook.file), hook.name)

    def names_in(self, file: str, owner: str) -> set[str]:
        """The attributes that the class `owner` defines or sets on `self`. With no owner, the module's names."""
        scope = _scope(self._module(file), owner)
        names = {name for statement in scope for name in _bound_names(statement)}
        if owner:
            nodes = (node for statement in scope for node in ast.walk(statement))
            stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
            names.update(node.attr for node in stores if ast.unparse(node.value) == "self")
        return names

    def _module(self, file: str) -> ast.Module:
        if file not in self._modules:
            self._modules[file] = parse(self.read(file) or b"", file)
        return self._modules[file]


def _scope(module: ast.Module, owner: str) -> list[ast.stmt]:
    """The statements of the class `owner`, or with no owner those of the module."""
    if not owner:
        return module.body
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name == owner]
    return classes[-1].body if classes else []


def _measure(module: ast.Module, dotted: str) -> Function | None:
    """The function `name` or `Class.name`, or None if the module does not define it."""
    owner, _, name = dotted.rpartition(".")
    # A later definition or assignment replaces the function, so every statement that binds it is part of it.
    bindings = [node for node in _scope(module, owner) if name in _bound_names(node)]
    if owner:
        bindings += [node for node in module.body if dotted in _bound_names(node)]
    definitions = [node for node in bindings if isinstance(node, _Definition)]
    if not definitions:
        return None
    text = json.dumps([_canonical(node) for node in bindings])
    return Function(hashlib.sha256(text.encode()).hexdigest(), tuple(_parameters(definitions[-1].args)))


def _bound_names(node: ast.AST) -> Iterator[str]:
    """What a statement defines, imports or assigns."""
    if isinstance(node, _Definition | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_names(child)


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
