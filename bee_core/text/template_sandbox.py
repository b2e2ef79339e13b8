"""A Jinja environment for templates that come with a model file, and so are untrusted.

Jinja's sandbox keeps a template away from Python's internals. This one also bounds its time and
memory: every loop, call, filter and operator reports to the `Budget` of the rendering.
"""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import functools
import json
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox, utils, visitor

from .template_limits import Budget, LimitError

# Whatever is not listed here is unavailable. Those that can amplify have a price in Budget.
_FILTERS = """abs attr capitalize center count d default dictsort e escape first float format
    groupby indent int items join last length list lower map max min reject rejectattr replace
    reverse round safe select selectattr sort string sum title trim truncate unique upper
    wordcount"""
_TEXT_METHODS = frozenset(
    """capitalize casefold center count endswith find format index isalnum isalpha isascii isdigit
    islower isnumeric isspace isupper join ljust lower lstrip partition removeprefix removesuffix
    replace rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip title
    upper zfill""".split()  # noqa: SIM905
)

_budget = contextvars.ContextVar[Budget]("budget")


class RaisedError(Exception):
    """The template called raise_exception, to refuse the conversation."""


def compile_template(source: str) -> jinja2.Template:
    environment = _environment()
    with _spending(Budget(source)):  # Compiling evaluates constant expressions.
        tree = _Metering().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))


def render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    with _spending(Budget(variables)):
        return template.render(variables)


@contextlib.contextmanager
def _spending(budget: Budget) -> Iterator[None]:
    earlier = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(earlier)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "%", "**"))

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.allow_operator(operator, left, right)
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.tick()
        budget.allow(budget.size(args) + budget.size(_own_arguments(kwargs)))
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str | int):
            name = function.__name__
            if name not in _TEXT_METHODS:
                raise LimitError(f"calls the method {name}, which templates may not")
            if name == "join":
                args = (list(*args),)
                budget.allow_call(name, args[0], owner)
            else:
                budget.allow_call(name, owner, *args, **_own_arguments(kwargs))
        if isinstance(function, runtime.LoopContext):  # A recursive loop's next level.
            args = (budget.paced(*args),)
        return budget.charge(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe_format = super().wrap_str_format(value)
        # Bound to its text again, so that `call` prices it like any other method.
        return safe_format and types.MethodType(
            functools.wraps(value)(lambda _, *args, **kwargs: safe_format(*args, **kwargs)),
            value.__self__,
        )

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Join the output of the template, a macro or a block."""
        budget, kept, length = _budget.get(), [], 0
        for part in parts:
            kept.append(part)
            length += len(part)
            budget.allow(length)
        return str(budget.charge("".join(kept)))


def _own_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Jinja passes a call the variables of the loop around it as well."""
    return {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}


class _Metering(visitor.NodeTransformer):
    """Sends the syntax that Jinja's sandbox does not intercept through filters that meter it."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.iter = _filtered(node.iter, "paced")
            case nodes.Concat():
                return _filtered(_filtered(nodes.List(node.nodes), "charged"), "join")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Compare():
                return _filtered(node, "charged")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "charged")
            case nodes.Block():  # Blocks can call each other without a loop or a call.
                raise LimitError("uses a block tag, which templates may not")
        return node


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None).set_lineno(value.lineno)  # type: ignore[return-value]


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Some take a context first.

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        subject, *rest = args[first:]
        if name in ("join", "sum"):
            subject = budget.charge(list(subject))
        budget.allow_call(name, subject, *rest, **kwargs)
        result = function(*args[:first], subject, *rest, **kwargs)
        return budget.paced(result) if isinstance(result, Iterator) else budget.charge(result)

    return metered


class _Generation(ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Its contents change, so their size is never known.


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers: keys keep their order, and nothing is escaped for HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and len(str(separators)) < 16:
        return encoder.encode(value)
    if len(str(indent)) > 16 or (isinstance(indent, int) and indent > 16):
        raise LimitError("indents too far")
    return _Environment.concat(encoder.iterencode(value))


def _raise_exception(message: Any) -> None:
    raise RaisedError(message)


def _strftime_now(layout: str) -> str:
    if len(layout) > 256:
        raise LimitError("asks for too long a date")
    return datetime.datetime.now().strftime(layout)


@functools.cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[ext.loopcontrols, _Generation],
    )
    allowed = {name: environment.filters[name] for name in _FILTERS.split()} | {"tojson": _to_json}
    environment.filters = {name: _metered(name, function) for name, function in allowed.items()}
    environment.filters["paced"] = lambda items: _budget.get().paced(items)
    environment.filters["charged"] = lambda value: _budget.get().charge(value)
    tests: dict[str, Any] = environment.tests
    environment.tests = {name: _metered(name, test) for name, test in tests.items()}
    environment.globals = {
        "dict": dict,
        "range": sandbox.safe_range,
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
    }
    return environment
