"""The optional C module, with a C version of each loop that runs once a block. Its sources are in native/."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

MODULE: ModuleType | None
try:
    MODULE = import_module("kvtier._native")
except ImportError:
    MODULE = None


def with_c_version(function: F) -> F:
    """Use a function's C version, if the module is built. Arguments are positional, and `__wrapped__` is the Python."""
    if MODULE is None:
        return function
    c_version = getattr(MODULE, function.__qualname__.replace(".", "_"))
    if "." not in function.__qualname__:  # a partial costs no Python frame, but cannot be a method
        return cast(F, wraps(function)(partial(c_version)))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return c_version(*arguments)

    return cast(F, call)


def with_c_job(function: F) -> F:
    """The same, for a C version that returns a job to be run without the GIL. A `NativePool` calls its `plan`."""
    if MODULE is None:
        return function
    plan, perform = getattr(MODULE, function.__name__), MODULE.perform

    @wraps(function)
    def call(*arguments: Any) -> Any:
        return perform(plan(*arguments))

    vars(call)["plan"] = plan
    return cast(F, call)


def borrow(user: str, lender: str, *names: str) -> bool:
    """Pass the addresses of another extension's functions to `user` in the C module. Return whether that worked."""
    with suppress(ImportError, OSError, AttributeError):
        library = ctypes.CDLL(import_module(lender).__file__)
        # Where there is a variant that dispatches, it picks the CPU's widest vectors.
        found = [getattr(library, f"{name}_dispatch", None) or getattr(library, name) for name in names]
        getattr(MODULE, user)(*(ctypes.cast(function, ctypes.c_void_p).value for function in found))
        return True
    return False


def with_c_version_if(borrowed: bool) -> Callable[[F], F]:
    return with_c_version if borrowed else lambda function: function


def with_c_job_if(borrowed: bool) -> Callable[[F], F]:
    return with_c_job if borrowed else lambda function: function
