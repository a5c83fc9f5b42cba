"""Imports the optional libraries of the `notebook` extra."""

from importlib import import_module
from typing import Any

from op_table.errors import UnsupportedError


def import_extra(module_name: str) -> Any:
    try:
        return import_module(module_name)
    except ImportError as error:
        package = module_name.partition(".")[0]
        raise UnsupportedError(f'this function requires {package}: pip install "ov-frontend[notebook]"') from error
