"""From the `ss` dialect to linalg, to fused kernels, and to native code. `pipeline` lists the steps."""
