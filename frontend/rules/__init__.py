"""The type rules that the checker and the builtins share, such as broadcasting, promotion and indexing."""
