"""Make Lightning's checkpoints resume exactly, on every rank."""

from .hooks import hook

__all__ = ["hook"]
