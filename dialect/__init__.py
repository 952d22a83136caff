"""Sizes, types and the `ss` MLIR dialect. `sizes` and `types` import no MLIR."""
