"""Registers the Task of a training run's Gin files, without the trainer."""

import importlib
import re
from collections.abc import Sequence
from typing import Any

import gin

from seqio_vocabs.core.errors import DataError, Error, recover


def register_from_gin(files: Sequence[str], bindings: Sequence[str], search_paths: Sequence[str]) -> str | None:
    """Returns the name in MIXTURE_OR_TASK_NAME, or that of TASK. Evaluating either registers it."""
    for path in search_paths:
        gin.add_config_file_search_path(path)
    try:
        gin.parse_config_files_and_bindings(files, bindings, finalize_config=False)
        if module := macro("MIXTURE_OR_TASK_MODULE"):
            importlib.import_module(module)
        task = macro("TASK")
        return macro("MIXTURE_OR_TASK_NAME") or getattr(task, "name", None)
    except Error:
        raise
    except (ValueError, SyntaxError, TypeError, ImportError, NameError, RuntimeError, AttributeError) as error:
        if unset := re.search(r"(?s)macro\(\) missing.*? in scope '(\w+)'", str(error)):
            raise DataError(
                f"The Gin files use %{unset[1]} and don't set it.", f"Add a line {unset[1]} = ..."
            ) from None
        if re.search("malformed node|Unable to parse value", str(error)):
            line = getattr(error, "text", None) or str(recover(error))
            raise DataError(
                f"Gin can't read the value in {line.strip()!r}.",
                "Text needs quotes, which a shell must pass on: --gin.NAME=\"'text'\".",
            ) from None
        raise DataError(f"The Gin settings are wrong: {recover(error)}") from None


def macro(name: str) -> Any:
    """The value of a Gin macro; None if it is unset or still `%gin.REQUIRED`."""
    value = gin.get_bindings(f"{name}/gin.macro", inherit_scopes=False).get("value")
    return None if value is gin.REQUIRED else value
