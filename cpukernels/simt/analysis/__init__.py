"""The observers that count and find bugs, and the cost model and advice built on their counts."""
