"""Build kernels from text such as ``"Scale(RBF(length_scale=10)) + Periodic"``. Nothing is evaluated."""

import ast
from collections.abc import Mapping
from typing import Any

from gpframe.errors import GPFrameError, InputError, InputTypeError, unknown
from gpframe.kernels.base import Kernel
from gpframe.parameters.component import MAX_PARTS
from gpframe.plugins.registry import COMBINERS, registry

# Room for a few thousand length scales written out in full.
MAX_CHARACTERS = 100_000


def get_kernel(expression: str, settings: Mapping[str, Any] | None = None) -> Kernel:
    """The kernel that a name or an expression describes.

    Args:
        expression: Registered names in any letter case, calls with literal arguments, ``+`` and ``*``.
        settings: Constructor keywords. Each goes to every named kernel that takes it, unless the
            expression gives that kernel a value itself.

    >>> get_kernel("2 * rbf + Matern(length_scale=3)", {"matern_nu": 1.5}).name()
    '(Scale(RBF) + Matern32)'
    """
    if not isinstance(expression, str):
        raise InputTypeError(f"A kernel name or expression must be text, such as 'RBF'; got {expression!r:.80}")
    if not isinstance(settings, Mapping | None):
        raise InputTypeError(f"kernel_settings must be a dict; got {settings!r:.80}")
    if len(expression) > MAX_CHARACTERS:
        raise InputError(f"A kernel expression may have at most {MAX_CHARACTERS:,} characters")
    try:
        tree = ast.parse(expression.strip().replace("\n", " "), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # The last two: deep nesting.
        reason = getattr(error, "msg", "it is nested too deeply or is not plain text")
        raise InputError(f"Cannot read the kernel expression {expression!r:.200}: {reason}") from None
    builder = _Builder(settings or {})
    kernel = builder.build(tree.body, 0)
    if not isinstance(kernel, Kernel):
        raise InputError(f"The expression {expression!r:.200} names no kernel. Try {', '.join(registry.names())}")
    for key in builder.settings:
        if key not in builder.accepted:
            raise unknown(f"{kernel.name()} setting", key, builder.accepted)
    return kernel


def as_kernel(kernel: Any, settings: Mapping[str, Any] | None = None) -> Kernel:
    """A kernel, from itself or from text."""
    if isinstance(kernel, str):
        return get_kernel(kernel, settings)
    if not isinstance(kernel, Kernel):
        raise InputTypeError(f"kernel must be a gpframe kernel, such as gp.RBF(), or its name; got {kernel!r:.80}")
    if settings:
        raise InputError("kernel_settings goes with kernel_choice; give a kernel object its settings directly")
    return kernel


class _Builder:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.accepted: dict[str, None] = {}

    def build(self, node: ast.expr, depth: int) -> Any:
        if depth > MAX_PARTS:
            raise InputError(f"A kernel expression may be nested at most {MAX_PARTS} deep")
        match node:
            case ast.Name() | ast.Attribute():
                return self._construct(node, [], {})
            case ast.Call(func, args, keywords):
                kwargs = {word.arg or "**": self.build(word.value, depth + 1) for word in keywords}
                if len(kwargs) < len(keywords):
                    raise InputError(f"A keyword is repeated at character {node.col_offset + 1} of the kernel")
                return self._construct(func, [self.build(arg, depth + 1) for arg in args], kwargs)
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
                a, b = self.build(left, depth + 1), self.build(right, depth + 1)
                kernels = isinstance(a, Kernel) + isinstance(b, Kernel)
                if isinstance(operator, ast.Add) and kernels == 2:
                    return a + b
                if (
                    isinstance(operator, ast.Mult)
                    and kernels
                    and all(isinstance(x, Kernel | int | float) for x in (a, b))
                ):
                    return a * b
                raise _not_allowed(node)
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise _not_allowed(node) from None

    def _construct(self, node: ast.expr, args: list[Any], kwargs: dict[str, Any]) -> Kernel:
        name = _dotted_name(node).removeprefix("gp.")
        cls = COMBINERS.get(name.lower())
        if cls is None:
            cls = registry.find(name)
            self.accepted |= dict.fromkeys(cls.keywords())
            meaning = cls.Settings.spellings()
            written = {
                meaning.get(key, key)
                for key in [*kwargs, *[*dict.fromkeys([*cls.part_names, *cls.positional, *cls.hypers])][: len(args)]]
            }
            kwargs = kwargs | {
                key: value
                for key, value in self.settings.items()
                if key in cls.keywords() and meaning.get(key, key) not in written
            }
        try:
            return cls(*args, **kwargs)
        except GPFrameError:
            raise
        except TypeError as error:
            raise InputTypeError(f"Cannot build {name} from these arguments: {error}") from None


def _dotted_name(node: ast.expr) -> str:
    words = []
    while isinstance(node, ast.Attribute):
        words.append(node.attr)
        node = node.value
    if not isinstance(node, ast.Name):
        raise _not_allowed(node)
    return ".".join([node.id, *reversed(words)])


def _not_allowed(node: ast.expr) -> InputError:
    return InputError(
        f"Cannot use what starts at character {node.col_offset + 1} of the kernel expression. It may hold "
        "kernel names, calls with literal arguments, kernel + kernel, kernel * kernel and number * kernel"
    )
