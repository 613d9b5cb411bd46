"""The operators that only move data."""
