"""The lessons' helpers. A folder belongs to the program of its name, and the rest is shared."""
