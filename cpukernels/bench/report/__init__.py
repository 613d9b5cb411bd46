"""Measurements as tables, charts, a page and a saved file."""
