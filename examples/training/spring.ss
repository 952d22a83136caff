# A network that solves the equation of a damped spring, u'' + 2 Damping u' + Stiffness u = 0, with u(0) = 1, u'(0) = 0.
from std.nn import Linear, linear
from std.optim import adamw, zeros_like

dim Width = 32
const DAMPING = 0.5
const STIFFNESS = 16.0

struct Net:
    first: Linear(1, Width)
    middle: Linear(Width, Width)
    last: Linear(Width, 1)

struct Moments:
    mean: Net
    spread: Net

## The factor `t * t` makes the starting conditions hold whatever the network gives.
fn position(t: [], net: Net) -> []:
    hidden = linear(t[None], net.first) |> sin |> linear(net.middle) |> tanh
    return 1 + t * t / (1 + t * t) * linear(hidden, net.last)[0]

fn imbalance(t: [], net: Net) -> []:
    speed, acceleration = value_and_grad(grad(position))(t, net)
    return acceleration + 2 * DAMPING * speed + STIFFNESS * position(t, net)

fn loss(net: Net, times: [n]) -> [] = mean([square(imbalance(times[i], net)) for i in n])

fn start(net: Net) -> Moments = Moments(each(zeros_like, net), each(zeros_like, net))

## Trains on `n` random times from 0 to `end`, and returns the loss.
fn step(mut net: Net, mut state: Moments, n: size, end: float, count: int, lr: float) -> []:
    value, gradients = value_and_grad(loss)(net, uniform([n]) * end)
    each(adamw, net, gradients, state.mean, state.spread, count, lr=lr, weight_decay=0.0)
    return value

fn solution(net: Net, times: [n]) -> [n] = [position(times[i], net) for i in n]
