"""A result as people read it: a listing, and a page."""
