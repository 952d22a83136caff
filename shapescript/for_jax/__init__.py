"""Makes a ShapeScript function one of JAX arrays. Only `to_jax` imports this, as JAX is optional."""
