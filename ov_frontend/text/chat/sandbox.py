"""Renders an untrusted Jinja template from a model file.

Jinja's sandbox blocks access to Python's internals, but not infinite loops or huge values. Every operation is therefore
charged to a budget for the data that it reads and creates, and operations with an unknown cost are removed.

MiniJinja 3.1's fuel limit is not a substitute: `'{:999999999}'.format(1)` allocates past it, and the process aborts if
the allocation fails. MiniJinja also lacks `list.append` and the `{% generation %}` tag that real templates use.
"""

import inspect
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from op_table.errors import Error, FormatError, InputError
from ov_frontend.text.chat.budget import COST_ESTIMATORS, OPERATION_COST, BudgetExceededError, RenderBudget

_MAX_SOURCE_LENGTH = 200_000
# Operations that do not traverse their first argument. Templates call them per message, so their cost is constant.
_CONSTANT_TIME_OPERATIONS = {
    *("append", "boolean", "callable", "d", "default", "defined", "false", "first", "get", "integer"),
    *("iterable", "last", "length", "mapping", "none", "number", "pop", "sameas", "sequence", "true", "undefined"),
}
_ALLOWED_FILTERS = (
    *("abs", "capitalize", "center", "count", "d", "default", "dictsort", "first", "float", "format", "indent", "int"),
    *("items", "join", "last", "length", "list", "lower", "map", "max", "min", "reject", "rejectattr", "replace"),
    *("reverse", "round", "select", "selectattr", "sort", "sum", "title", "trim", "truncate", "unique", "upper"),
    "wordcount",
)
_BLOCKED_METHODS = ("encode", "expandtabs", "format_map", "fromkeys", "maketrans", "sort", "translate")

_budget: ContextVar[RenderBudget] = ContextVar("budget")


def render_template(source: str, variables: dict[str, Any]) -> str:
    """Render the template `source`, which can mutate the lists and dicts in `variables`."""
    with _enforce_limits(variables) as budget:
        return budget.join_chunks(_compile_template(source).generate(variables))


@contextmanager
def _enforce_limits(variables: dict[str, Any]) -> Generator[RenderBudget]:
    """Install a new budget, and convert any exception that is not an `Error` to a FormatError."""
    try:
        _budget.set(budget := RenderBudget(variables))
        yield budget
    except Error:
        raise
    except BudgetExceededError as error:
        raise FormatError(f"the chat template was aborted: {error}") from None
    except RecursionError:
        raise FormatError("the chat template was aborted: it exceeds the recursion limit") from None
    except TemplateSyntaxError as error:
        message = _to_single_line(error.message)
        raise FormatError(f"the chat template has a syntax error at line {error.lineno}: {message}") from error
    except Exception as error:
        raise FormatError(f"the chat template failed: {type(error).__name__}: {_to_single_line(error)}") from error


def _to_single_line(message: object) -> str:
    return " ".join(str(message)[:500].split())


@lru_cache(16)
def _compile_template(source: str) -> Template:
    if len(source) > _MAX_SOURCE_LENGTH:
        raise BudgetExceededError(f"it is longer than {_MAX_SOURCE_LENGTH:,} characters")
    environment = _MeteredEnvironment()
    tree = _MeteringTransformer().visit(environment.parse(source))
    # Jinja's compiler iterates over all variables at each branch.
    names = {name.name for name in tree.find_all(nodes.Name)}
    _budget.get().charge_work(OPERATION_COST // 4 * len(names) * sum(1 for _ in tree.find_all(nodes.If)))
    return environment.from_string(tree.set_environment(environment))


def _call_metered(name: str, operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `operation()` and charge its cost. `args` and `kwargs` are its operands, receiver first."""
    budget = _budget.get()
    budget.charge_work(OPERATION_COST)
    is_constant_time = name in _CONSTANT_TIME_OPERATIONS
    for value in (*args[is_constant_time:], *kwargs.values()):
        budget.charge_traversal(value)
    if name in COST_ESTIMATORS:
        budget.charge_allocation(COST_ESTIMATORS[name](*args, **kwargs))
    result = operation()
    if isinstance(result, Iterator):
        # An iterator would defer its work to unmetered code. llama.cpp also returns lists.
        result = list(result)
    if not is_constant_time:
        budget.charge_traversal(result)
    return result


def _add_metering(name: str, function: Any) -> Callable[..., Any]:
    n_context_args = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes its context as the first argument

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        return _call_metered(name, lambda: function(*args, **kwargs), args[n_context_args:], kwargs)

    return call_function


class _MeteredEnvironment(SandboxedEnvironment):
    """The Jinja dialect that `transformers` and llama.cpp provide to chat templates."""

    intercepted_binops = frozenset(SandboxedEnvironment.default_binop_table)

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        filters: dict[str, Any] = {name: self.filters[name] for name in _ALLOWED_FILTERS}
        escape = self.filters["escape"]
        # Jinja's built-in `safe` and `escape` return Markup, which escapes any string concatenated to it.
        filters |= dict.fromkeys(("e", "escape"), lambda value: str(escape(value)))
        filters |= {
            "safe": _to_string,
            "string": _to_string,
            "tojson": _to_json,
            "from_json": lambda text: json.loads(text),
        }
        self.filters = {name: _add_metering(name, function) for name, function in filters.items()}
        self.filters |= {"_charge_traversal": _charge_traversal, "_charge_work": _charge_work}
        self.tests = {
            name: test if name in _CONSTANT_TIME_OPERATIONS or name == "string" else _add_metering(name, test)
            for name, test in self.tests.items()
        }
        del self.globals["lipsum"]
        self.globals |= {
            "namespace": _OpaqueNamespace,
            "raise_exception": _raise_exception,
            "strftime_now": _format_current_time,
        }

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_allowed_type = isinstance(obj, str | list | tuple | dict | LoopContext | Namespace | Cycler | Macro)
        is_blocked = callable(value) and attr in _BLOCKED_METHODS
        return is_allowed_type and not is_blocked and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapper = super().wrap_str_format(value)
        return wrapper if wrapper and wrapper.__name__ not in _BLOCKED_METHODS else None

    def getattr(self, obj: Any, attribute: str) -> Any:
        _budget.get().charge_work(OPERATION_COST // 4)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().charge_traversal(argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, str | list) and isinstance(right, str | list):
            _budget.get().charge_allocation((len(left) + len(right)) * (1 if isinstance(left, str) else 8))
            return self.binop_table[operator](left, right)
        return _call_metered(operator, lambda: self.binop_table[operator](left, right), (left, right), {})

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        base_call = super().call
        method = inspect.unwrap(callee) if inspect.isfunction(callee) else callee
        template_kwargs = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        name = ""
        operands = args
        if inspect.isroutine(method) and isinstance(
            receiver := getattr(method, "__self__", None), str | list | tuple | dict
        ):
            name = method.__name__
            # The estimator for `join` has the filter's argument order: items first.
            operands = (*args, receiver) if name == "join" else (receiver, *args)
        return _call_metered(name, lambda: base_call(context, callee, *args, **kwargs), operands, template_kwargs)


class _MeteringTransformer(NodeTransformer):
    """Instruments the nodes that Jinja compiles to inline Python: loops, output, `~`, comparisons, slices and keys."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.Output() | nodes.Concat():
                node.nodes = [_wrap_in_traversal_charge(child) for child in node.nodes]
            case nodes.Compare() | nodes.Operand():
                node.expr = _wrap_in_traversal_charge(node.expr)
            case nodes.Pair():
                node.key = _wrap_in_traversal_charge(node.key)
            case nodes.Getitem(arg=nodes.Slice()) | nodes.Neg():
                return _wrap_in_traversal_charge(node)
            case nodes.Include() | nodes.Import() | nodes.FromImport() | nodes.Extends() | nodes.Block():
                raise TemplateSyntaxError("references to other templates are not supported", node.lineno)
            case nodes.For() | nodes.Macro() | nodes.CallBlock():
                cost = nodes.Const(OPERATION_COST + sum(1 for _ in node.find_all(nodes.Node)))
                charge = _wrap_in_filter(nodes.Const(None), "_charge_work", cost)
                node.body.insert(0, nodes.ExprStmt(charge, lineno=node.lineno))
                if isinstance(node, nodes.For) and node.test:
                    node.test = _wrap_in_filter(node.test, "_charge_work", cost)
        return node


def _wrap_in_filter(node: Any, name: str, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(args), [], None, None, lineno=node.lineno or 1)


def _wrap_in_traversal_charge(node: nodes.Expr) -> nodes.Filter:
    return _wrap_in_filter(node, "_charge_traversal")


# Without `pass_context`, Jinja constant-folds a filter whose arguments are constants.
@pass_context
def _charge_traversal(_context: Context, value: Any) -> Any:
    _budget.get().charge_traversal(value)
    return value


@pass_context
def _charge_work(_context: Context, value: Any, work: int) -> Any:
    _budget.get().charge_work(abs(int(work)))  # a template can call this filter with a negative `work`
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and has no effect on a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<namespace>"  # the budget does not measure a namespace's attributes, so they are omitted


def _to_string(value: Any) -> str:
    return str(value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Serialize `value` as JSON. Unlike Jinja's `tojson`, this preserves key order and does not escape HTML."""
    budget = _budget.get()
    if isinstance(indent, int):
        budget.charge_allocation(indent)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return budget.join_chunks(encoder.iterencode(value))


def _raise_exception(message: object) -> NoReturn:
    raise InputError(f"the chat template rejected the messages: {_to_single_line(message)}")


def _format_current_time(pattern: str) -> str:
    _budget.get().charge_allocation(256 * len(pattern))  # Python's upper bound on the output length
    return datetime.now().strftime(pattern)
