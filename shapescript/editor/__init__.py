"""Help for the person who writes a program: the language server, highlighting and notebooks."""
