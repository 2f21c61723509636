"""Build kernels, likelihoods, means and solvers from text such as ``"Scale(RBF) + Periodic"``. Nothing is evaluated."""

import ast
import contextlib
from collections.abc import Mapping
from typing import Any

from gpframe.errors import GPFrameError, InputError, InputTypeError, unknown
from gpframe.kernels.base import Kernel
from gpframe.parameters.component import MAX_PARTS
from gpframe.plugins.hookspecs import KINDS
from gpframe.plugins.registry import registry

# Room for a few thousand length scales written out in full. An expression in a model file has no limit.
MAX_CHARACTERS = 100_000


def get_kernel(expression: str, settings: Mapping[str, Any] | None = None) -> Kernel:
    """The kernel that a name or an expression describes.

    Args:
        expression: Registered names in any letter case, calls with literal arguments, ``+`` and ``*``.
        settings: Constructor keywords. Each goes to every named kernel that takes it, unless the
            expression gives that kernel a value itself. ``columns`` and ``label`` go only to kernels without parts.

    >>> get_kernel("2 * rbf + Matern(length_scale=3)", {"matern_nu": 1.5}).name()
    '(Scale(RBF) + Matern32)'
    """
    if not isinstance(expression, str):
        raise InputTypeError(f"A kernel name or expression must be text, such as 'RBF'; got {expression!r:.80}")
    return resolve("kernel", expression, settings)


def as_kernel(kernel: Any, settings: Mapping[str, Any] | None = None) -> Kernel:
    """A kernel, from itself or from text."""
    return resolve("kernel", kernel, settings)


def resolve(kind: str, given: Any, settings: Mapping[str, Any] | None = None) -> Any:
    """What a user's argument stands for: an object of this kind, from itself or from a name or an expression.

    >>> resolve("solver", "sparse(num_inducing=64)")
    Sparse(num_inducing=64)
    """
    if not isinstance(settings, Mapping | None):
        raise InputTypeError(f"kernel_settings must be a dict; got {settings!r:.80}")
    if isinstance(given, str):
        if len(given) > MAX_CHARACTERS:
            raise InputError(f"A {kind} expression may have at most {MAX_CHARACTERS:,} characters. Pass an object")
        return parse(kind, given, settings)
    if not isinstance(given, KINDS[kind]):
        is_class = isinstance(given, type) and issubclass(given, KINDS[kind])
        advice = f"Write {given.__name__}()" if is_class else f"Valid: {', '.join(registry.names(kind))}"
        raise InputTypeError(f"{kind} must be a gpframe {kind} or its name; got {given!r:.80}. {advice}")
    if settings:
        raise InputError("kernel_settings goes with kernel_choice; give a kernel object its settings directly")
    return given


def parse(kind: str, expression: str, settings: Mapping[str, Any] | None = None) -> Any:
    """The object of this kind that an expression of any length describes."""
    try:
        tree = ast.parse(expression.strip().replace("\n", " "), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # The last two: deep nesting.
        reason = getattr(error, "msg", "it is nested too deeply or is not plain text")
        raise InputError(f"Cannot read the {kind} expression {expression!r:.200}: {reason}") from None
    builder = _Builder(kind, settings or {})
    built = builder.build(tree.body, 0)
    if not isinstance(built, KINDS[kind]):
        raise InputError(f"The expression {expression!r:.200} names no {kind}. Try {', '.join(registry.names(kind))}")
    for key in builder.settings:
        if key not in builder.accepted:
            raise unknown(f"{built.name()} setting", key, builder.accepted)  # type: ignore[attr-defined]
    return built


class _Builder:
    def __init__(self, kind: str, settings: Mapping[str, Any]) -> None:
        self.kind, self.settings = kind, settings
        #: The keywords that any class in the expression takes from the settings.
        self.accepted: dict[str, None] = {}

    def build(self, node: ast.expr, depth: int) -> Any:
        if depth > MAX_PARTS:
            raise InputError(f"A {self.kind} expression may be nested at most {MAX_PARTS} deep")
        match node:
            case ast.Name() | ast.Attribute():
                return self._construct(node, [], {})
            case ast.Call(func, args, keywords):
                kwargs = {word.arg or "**": self.build(word.value, depth + 1) for word in keywords}
                if len(kwargs) < len(keywords):
                    raise InputError(f"A keyword is repeated at character {node.col_offset + 1} of the {self.kind}")
                return self._construct(func, [self.build(arg, depth + 1) for arg in args], kwargs)
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
                a, b = self.build(left, depth + 1), self.build(right, depth + 1)
                if isinstance(a, KINDS[self.kind]) or isinstance(b, KINDS[self.kind]):
                    with contextlib.suppress(TypeError):  # The class has no such operator for the other operand.
                        return a + b if isinstance(operator, ast.Add) else a * b
                raise self._not_allowed(node)
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise self._not_allowed(node) from None

    def _construct(self, node: ast.expr, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = self._dotted_name(node).removeprefix("gp.")
        cls = registry.find(self.kind, name)
        if self.settings:
            kwargs = kwargs | self._settings_for(cls, len(args), kwargs)
        try:
            return cls(*args, **kwargs)
        except GPFrameError:
            raise
        except TypeError as error:
            raise InputTypeError(f"Cannot build {name} from these arguments: {error}") from None

    def _settings_for(self, cls: type[Kernel], by_position: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a class takes, and that the expression has not given it."""
        # Columns that both a wrapper and its part chose would be chosen twice.
        taken = [key for key in cls.keywords() if not (cls.part_names and key in ("columns", "label"))]
        self.accepted |= dict.fromkeys(taken)
        positional = list(dict.fromkeys([*cls.part_names, *cls.positional, *cls.hypers]))
        meaning = cls.Settings.spellings()
        written = {meaning.get(key, key) for key in [*kwargs, *positional[:by_position]]}
        return {key: v for key, v in self.settings.items() if key in taken and meaning.get(key, key) not in written}

    def _dotted_name(self, node: ast.expr) -> str:
        words = []
        while isinstance(node, ast.Attribute):
            words.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            raise self._not_allowed(node)
        return ".".join([node.id, *reversed(words)])

    def _not_allowed(self, node: ast.expr) -> InputError:
        return InputError(
            f"Cannot use what starts at character {node.col_offset + 1} of the {self.kind} expression. It may hold "
            f"{self.kind} names and calls with literal arguments"
            + ", kernel + kernel, kernel * kernel and number * kernel"
            * (self.kind == "kernel")
        )
