"""The operators on pictures: greyscale and blurs."""
