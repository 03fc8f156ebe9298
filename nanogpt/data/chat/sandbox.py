"""Runs a model's Jinja template as `transformers` does, but within limits on its work and on the text that it makes.

Jinja's own sandbox limits neither. The work is counted and not timed, so the outcome is the same on every machine,
and it needs no signal or child process, which a ZeroGPU worker cannot use.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from nanogpt.data.readers.records import Message
from nanogpt.errors import UserError

MAX_STEPS = 4 * 10**6  # expressions evaluated, however long the conversation is
MAX_SOURCE = 200_000  # characters; Jinja is slow to compile

# The filters and methods whose result can be as large as the product of their arguments.
_GROWING = {"replace", "join", "translate", "indent", "wordwrap", "urlize", "tojson", "expandtabs"}
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_FORMATTING = {"%", "format", "format_map", "strftime"}
_WIDE_FIELD = re.compile(r"%(\([^%]*\))?[^a-zA-Z%]*(\*|\d{4})|\{[^{}:]*:[^{}]*(\{|\d{4})")
_LOOKUPS = (nodes.Name, nodes.Getattr, nodes.Getitem, nodes.CondExpr, nodes.And, nodes.Or)  # they build nothing


class TemplateRefusal(UserError):
    """The template does not take this conversation."""


class TemplateRunaway(UserError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"The model's chat template {fault}. Choose another model, or mend its template.")


class _Budget:
    """Grows with the conversation. Some templates go through all the messages again for each one."""

    def __init__(self, messages: Sequence[Message]) -> None:
        count, size = len(messages), sum(len(str(value)) for message in messages for value in message.values())
        self.steps = min(MAX_STEPS, 50_000 + 1000 * count + 50 * count**2 + 10 * size)
        self.longest = 100_000 + 1000 * count + 10 * size  # of any one value, and of the result
        self.characters = 100 * size + min(2**28, 100 * self.longest + 10 * count * size)  # of all values together

    def spend(self, characters: int) -> None:
        self.steps -= 1
        self.characters -= characters
        if characters > self.longest or self.characters < 0:
            raise TemplateRunaway("makes far more text than the conversation holds")
        if self.steps < 0:
            raise TemplateRunaway("loops far longer than the conversation needs")

    def size(self, value: Any) -> int:
        """About its length as text. What it holds twice counts twice."""
        self.spend(0)
        if isinstance(value, str | bytes | range):
            return len(value)
        if isinstance(value, int) and value.bit_length() > 128:
            raise TemplateRunaway("computes with huge numbers")
        if isinstance(value, Collection):
            return 1 + sum(map(self.size, value.items() if isinstance(value, dict) else value))
        return 1

    def expect(self, name: str, subject: Any, *arguments: Any) -> None:
        """Pay ahead for an operation that could fill the memory in one step."""
        if name in ("*", "**"):
            for one, other in ((subject, *arguments), (*arguments, subject)):
                if isinstance(other, int) and (name == "**" or not isinstance(one, int | float)):
                    self.spend(self.size(one) * abs(other))
        elif name in _FORMATTING and isinstance(subject, str):
            fields = subject.count("%") + subject.count("{")
            self.spend(self.longest + 1 if _WIDE_FIELD.search(subject) else fields * self.size(arguments))
        elif name in _GROWING or name in _PADDING:
            sizes = [abs(each) if isinstance(each, int) else self.size(each) for each in arguments]
            self.spend(max(sizes, default=0) * (_places(name, subject, *arguments) if name in _GROWING else 1))


def _places(name: str, subject: Any, first: Any = None, *_: Any) -> int:
    """In how many places of `subject` an operation may put its argument."""
    if isinstance(subject, str) and isinstance(mark := {"replace": first, "indent": "\n"}.get(name), str):
        return subject.count(mark)
    return len(subject) if isinstance(subject, Collection) else 1


_budget: ContextVar[_Budget] = ContextVar("budget")  # each thread has its own


@jinja2.pass_context  # so that Jinja does not evaluate it while it compiles
def _counted(_: object, value: Any, is_new: bool) -> Any:
    budget = _budget.get()
    if is_new and type(value) not in (str, bool):
        budget.spend(budget.size(value))
    else:
        budget.spend(len(value) if isinstance(value, (str, list, range)) else 0)
    return value


class _CountEverything(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):  # an empty body counts too
            node.body.insert(0, nodes.ExprStmt(self.visit(nodes.Const(None))))
        elif isinstance(node, nodes.CallBlock):  # it takes only a bare call
            node.call = node.call.node  # type: ignore[assignment]
        elif isinstance(node, nodes.Expr) and not isinstance(node, nodes.Slice | nodes.NSRef):  # noqa: SIM102
            if getattr(node, "ctx", "load") == "load":
                return nodes.Filter(node, "counted", [nodes.Const(not isinstance(node, _LOOKUPS))], [], None, None)
        return node


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test can also be called by name, as in `map`, where no expression counts its result."""
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes its own state first

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        own, subject, *rest = args[:start], *args[start:]
        subject = list(subject) if name == "join" else subject  # a generator has no length
        _budget.get().expect(name, subject, *rest, *kwargs.values())
        return _counted(None, function(*own, subject, *rest, **kwargs), is_new=True)

    return checked


@functools.cache
def _environment() -> jinja2.Environment:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    theirs = _compile_jinja_template("").environment  # with the filters, tags and globals that templates expect

    def call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name == "join" and args:
            args = (list(args[0]), *args[1:])
            _budget.get().expect(name, args[0], subject)
        elif isinstance(name, str):
            given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            _budget.get().expect(name, *([] if name == "strftime" else [subject]), *args, *given)
        return theirs.call(context, function, *args, **kwargs)

    def call_binop(context: Any, operator: str, left: Any, right: Any) -> Any:
        _budget.get().expect(operator, left, right)
        return theirs.call_binop(context, operator, left, right)

    class Namespace(theirs.globals["namespace"]):  # type: ignore[name-defined]
        def __repr__(self) -> str:
            return "<Namespace>"  # its content can change after it was counted

    ours = theirs.overlay(optimized=False)
    ours.call, ours.call_binop, ours.intercepted_binops = call, call_binop, frozenset({"*", "**", "%"})
    ours.filters = {name: _checked(name, each) for name, each in theirs.filters.items()} | {"counted": _counted}
    ours.tests = {name: _checked(name, each) for name, each in theirs.tests.items()}
    ours.globals = {**theirs.globals, "namespace": Namespace, "lipsum": None}
    return ours


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        if len(source) > MAX_SOURCE:
            raise TemplateRunaway(f"is over {MAX_SOURCE:,} characters long")
        environment = _environment()
        try:
            tree = _CountEverything().visit(environment.parse(source)).set_lineno(1).set_environment(environment)
            self._template = environment.from_string(tree, {"tools": None, "documents": None, **variables})
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise UserError(f"The model's chat template is broken ({error}). Choose another model.") from None

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        _budget.set(_Budget(messages))
        try:
            text = self._template.render(messages=list(messages), add_generation_prompt=add_generation_prompt)
        except UserError:
            raise
        except RecursionError:
            raise TemplateRunaway("calls itself without end") from None
        except Exception as error:  # a template is a program, and can fail in any way
            start = "".join(filter(str.isprintable, str(messages[0]["content"])[:60])) if messages else ""
            raise TemplateRefusal(f"The model's chat template refuses the conversation {start!r}: {error}") from None
        _budget.get().spend(len(text))
        return text
