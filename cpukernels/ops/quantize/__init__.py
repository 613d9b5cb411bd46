"""Low precision. To learn how it works, read `formats/block.py`, a format, then `stream.py`."""
