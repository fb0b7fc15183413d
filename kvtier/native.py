"""The optional C module, which has a twin of each loop that runs once for every block. Its sources are in native/."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

MODULE: ModuleType | None
try:
    MODULE = import_module("kvtier._native")
except ImportError:
    MODULE = None


def twinned(function: F) -> F:
    """Use the C twin, if there is the module. The arguments are positional, and `__wrapped__` is the Python."""
    if MODULE is None:
        return function
    twin = getattr(MODULE, function.__qualname__.replace(".", "_"))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return twin(*arguments)

    return cast(F, call)
