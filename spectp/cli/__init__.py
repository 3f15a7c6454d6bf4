"""The `spectp` command."""

from spectp.cli.parser import main

__all__ = ["main"]
