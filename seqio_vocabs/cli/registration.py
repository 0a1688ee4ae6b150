"""Registers the Tasks that `--module_import` and the Gin flags name."""

import argparse
import importlib
import os
import sys

from seqio_vocabs.core.errors import DataError, recover


def register_tasks(args: argparse.Namespace) -> str | None:
    """Returns the name of the Task or Mixture that Gin's MIXTURE_OR_TASK_NAME or TASK holds, if either does."""
    from seqio_vocabs.registering.gin_tasks import register_from_gin

    if args.module_import and "" not in sys.path:
        sys.path.append(os.getcwd())
    for module in args.module_import:
        if not module or module.startswith(".") or os.sep in module:
            raise DataError(f"--module_import {module} isn't a module's name.", "For my/tasks.py, pass my.tasks.")
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise DataError(f"Can't import {module}: {recover(error)}.", "Check its name and PYTHONPATH.") from None
    if not args.gin_file and not args.gin_bindings:
        return None
    return register_from_gin(args.gin_file, args.gin_bindings, args.gin_search_paths or ())


def registering_flags(args: argparse.Namespace) -> list[str]:
    """The same flags again, for a command that an error suggests."""
    names = "module_import", "gin_file", "gin_search_paths", "gin_bindings"
    return [word for name in names for value in getattr(args, name) or () for word in (f"--{name}", value)]
