"""The tensor that a network sees, and how an operation on it finds its rule."""
