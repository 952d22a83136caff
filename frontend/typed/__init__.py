"""What the checker produces: the types of the language, and the typed tree."""
