"""Sorting, top-k and sampling."""
