"""Turns text into a typed tree, and that into the `ss` dialect or into PyTorch code. Only `to_ss` imports MLIR.

Each room imports only those above it in this table.

| Room | Job |
|---|---|
| `source`, `search` | Positions in a text, and where an import is looked for |
| `typed` | The language's types, and the typed tree |
| `diagnostics` | Errors, their explanations, and the limits of a program |
| `syntax` | The lexer, the parser and the syntax tree |
| `items` | What a file declares: sizes, constants, structs and signatures |
| `rules` | The type rules that are shared, such as broadcasting and indexing |
| `builtins` | Each builtin's type rule, PyTorch spelling and expansion |
| `check` | Expressions, statements and calls |
| `program` | Files, their imports, and the check of a whole program |
| `emit`, `formatter` | What is made from a checked program, or from a parsed one |

`library` holds the standard library, which is written in ShapeScript.
"""
