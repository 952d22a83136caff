# Optimisers, with the arithmetic and the defaults of `torch.optim`. Each updates one tensor in place, and
# `each(adamw, model, gradients, m, v, step)` updates all of a model's.

## With `each`, this makes an optimiser's first state.
fn zeros_like[T](x: T[...]) -> T[...] = zeros(T[...])

fn sgd[T: float](mut p: T[...], gradient: T[...], lr = 1e-3, weight_decay = 0.0):
    p -= lr * (gradient + weight_decay * p)

## `velocity` starts at 0.
fn sgd_momentum[T: float](
    mut p: T[...],
    gradient: T[...],
    mut velocity: T[...],
    lr = 1e-3,
    momentum = 0.9,
    weight_decay = 0.0,
    nesterov = false,
):
    gradient += weight_decay * p
    velocity = momentum * velocity + gradient
    p -= lr * where(nesterov, gradient + momentum * velocity, velocity)

## `m` and `v` start at 0, and `step` counts from 1.
fn adamw[T: float](
    mut p: T[...],
    gradient: T[...],
    mut m: T[...],
    mut v: T[...],
    step: int,
    lr = 1e-3,
    beta1 = 0.9,
    beta2 = 0.999,
    eps = 1e-8,
    weight_decay = 0.01,
):
    m += (1 - beta1) * (gradient - m)
    v = beta2 * v + (1 - beta2) * square(gradient)
    spread = sqrt(v) * rsqrt(1 - beta2 ** step) + eps
    p = p * (1 - lr * weight_decay) - lr / (1 - beta1 ** step) * m / spread

## With `each`, this sums the squares of all of a model's gradients into `total`.
fn add_squares[T: float](gradient: T[...], mut total: []):
    total += sum(square(gradient to f32))

## Scales a gradient as `clip_grad_norm_` does, given the sum of the squares of all gradients.
fn clip[T: float](gradient: T[...], squares: [], max_norm: float) -> T[...]:
    return gradient * (minimum(max_norm / (sqrt(squares) + 1e-6), 1) to T)
