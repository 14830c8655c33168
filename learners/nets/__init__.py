"""The algorithms share these layers."""
