"""RWKV-4's WKV op. This package imports only itself, so it can be used without the rest."""

from .op import wkv

__all__ = ["wkv"]
