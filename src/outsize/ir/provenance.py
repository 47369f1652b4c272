"""Which of the user's lines an equation comes from."""

import os
import site
import sysconfig

import jax
from jax.extend.core import JaxprEqn

_OWN = tuple(os.path.dirname(path) + os.sep for path in (jax.__file__, os.path.dirname(__file__)))
_INSTALLED = tuple(
    folder + os.sep
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)


def is_in_library(place: str) -> bool:
    """Return True if a file's name, or a text that has one, points into JAX or another installed package."""
    return any(folder in place for folder in (_OWN[0], *_INSTALLED))


def users_line(eqn: JaxprEqn) -> str:
    """Return ``file:line:column (function)`` for the innermost call that the user wrote, if that is known.

    If all of the traced function is in installed packages, the outermost of those is taken for the user's.
    """
    traceback, found = eqn.source_info.traceback, None
    if traceback is None:
        return ""
    for code, instruction in zip(*traceback.raw_frames()):
        if not code.co_filename.startswith(_OWN):
            found = code, instruction
            if not is_in_library(code.co_filename):
                break
        elif found and code.co_filename.startswith(_OWN[1]):
            break
    if not found:
        return ""
    line, column, _, _ = traceback.code_addr2location(*found)
    return f"{found[0].co_filename}:{line}:{column} ({found[0].co_qualname})"
