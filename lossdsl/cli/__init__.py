"""The `lossdsl` command. Its modules import torch only inside the commands that need it."""

from lossdsl.cli.app import main

__all__ = ["main"]
