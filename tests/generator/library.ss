# What generated programs import.

domain Signed = -1.5..2

## Its argument, doubled by PyTorch.
extern fn doubled[T: float](x: T[n]) -> T[n] = "generator.programs.doubled"

fn scaled[T](x: T[...], by = 2) -> T[...] = x * by

fn waves[T: float](x: T[...]) -> T[] = sum(tanh(x) * 0.125)
