# What generated programs import.

const TWO = 2
domain Signed = -1.5..TWO

## Its argument, doubled by PyTorch.
extern fn doubled[T: float](x: T[n]) -> T[n] = "generator.programs.doubled"

fn scaled[T](x: T[...], by = 2) -> T[...] = x * by

fn waves[T: float](x: T[...]) -> T[] = sum(tanh(x) * 0.125)

fn summed[T](a: T[...], b: T[...]) -> T[...] = a + b
