"""Runs a chat template with transformers' settings and helpers, in Jinja's sandbox and within limits."""

import contextvars
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from seqio_vocabs.core.errors import BadRecordError, DataError
from seqio_vocabs.core.once import once
from seqio_vocabs.objectives.chat import notes

# Turns of loops and calls of macros, for one conversation.
MAX_STEPS = 3_000_000
MAX_CHARACTERS = 1 << 27
_MAX_POWER_BITS = 1 << 16
_DICT_MEMBERS = frozenset(dir(dict))
_PLAIN_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "get", "items", "lower"))
_USUAL_TYPES = frozenset((str, dict, list, jinja2.runtime.LoopContext, jinja2.utils.Namespace))

_safe_attributes: set[tuple[type, str]] = set()
_steps_left: contextvars.ContextVar[list[int]] = contextvars.ContextVar("steps_left")


def _step() -> None:
    left = _steps_left.get()
    left[0] -= 1
    if left[0] < 0:
        raise BadRecordError(
            f"the chat template hasn't ended after {MAX_STEPS:,} steps.", "Check the template for an endless loop."
        )


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise BadRecordError(
            f"the chat template makes over {MAX_CHARACTERS:,} characters.", "Fix the template, or shorten the record."
        )


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


class _Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` blocks, which say what the model must generate."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (nodes.Output([nodes.Name(f"_block_{edge}", "load")]) for edge in ("opens", "closes"))
        # As in transformers, a variable that is set inside isn't seen after it.
        return nodes.Scope([opens, *body, closes]).set_lineno(line)


class _Limits(jinja2.visitor.NodeTransformer):
    """Counts each loop's turns, and measures each text that a template builds up."""

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_counted")
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        node.node = _filtered(node.node, "_bounded")
        return node


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for items, times in (left, right), (right, left):
            if isinstance(items, str | list | tuple) and isinstance(times, int):
                _check_size(len(items) * times)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_POWER_BITS:
                raise OverflowError("a number is too large")
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a template's time goes to `message.role` and its like, for which Jinja first raises an error."""
        if type(obj) is dict and attribute not in _DICT_MEMBERS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's answer depends only on the type and the name, and finding it takes longer than the look-up."""
        if type(obj) not in _USUAL_TYPES:
            return super().is_safe_attribute(obj, attr, value)
        if (type(obj), attr) not in _safe_attributes and super().is_safe_attribute(obj, attr, value):
            _safe_attributes.add((type(obj), attr))
        return (type(obj), attr) in _safe_attributes

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step()
        if type(getattr(function, "__self__", None)) in (str, dict) and function.__name__ in _PLAIN_METHODS:
            return function(*args, **{name: value for name, value in kwargs.items() if not name.endswith("_vars")})
        return _bounded(super().call(context, function, *map(_bounded, args), **kwargs))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Program:
    """A compiled template. Get it with `compiled`."""

    def __init__(self, text: str) -> None:
        # Not optimized, since Jinja would run the filters that set our limits on constants while it compiles.
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters.update(tojson=_tojson, _counted=_counted, _bounded=_bounded)
        environment.globals.update(raise_exception=_raise_exception)
        try:
            tree = environment.parse(text)
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            literals = (node.data if isinstance(node, nodes.TemplateData) else node.value for node in _literals(tree))
            self.literals = "\0".join(literal for literal in literals if isinstance(literal, str))
            builders = tree.find_all((nodes.Macro, nodes.AssignBlock, nodes.FilterBlock))
            # Whether a generation block is written into a value, which the template could then trim or cut.
            self.builds_blocks = any(x.name == "_block_opens" for node in builders for x in node.find_all(nodes.Name))
            self._template = environment.from_string(_Limits().visit(tree).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"The chat template, line {error.lineno}: {error.message}", "Fix the template.") from None
        self.has_blocks = "_block_opens" in self.names

    def run(self, variables: Mapping[str, Any], notes_blocks: bool) -> str:
        edges = [notes.note(kind) if notes_blocks else "" for kind in (notes.BLOCK_OPENS, notes.BLOCK_CLOSES)]
        token = _steps_left.set([MAX_STEPS])
        parts, size = [], 0
        try:
            for part in self._template.generate(variables, _block_opens=edges[0], _block_closes=edges[1]):
                parts.append(part)
                if (size := size + len(part)) > MAX_CHARACTERS:
                    _check_size(size)
        finally:
            _steps_left.reset(token)
        return "".join(parts)


def _literals(tree: nodes.Template) -> Iterator[Any]:
    return tree.find_all((nodes.TemplateData, nodes.Const))


compiled = once(Program)
