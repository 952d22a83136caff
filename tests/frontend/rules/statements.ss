dim D = 8

fn rebinding(x: [n D]) -> (f16[n], []):
    x = sum(x, over=D)
    y: [n] = x
    h, c = x to f16, sum(y)
    h, c = c, h
    _, h = c, h
    return c, h

fn annotations(x: [n], y: [m], p: Unit[n]) -> Unit[n]:
    a: [n] = y  # E0401
    b: f16 = x  # E0303
    c: Unit = x  # E0305
    half: [n] = x to f16
    rate: float = 1
    a, b = x  # E0302
    x + 1 = x  # E0503
    kept: [n] = p
    return kept

fn coexisting(w: [h w], n: size) -> [h]:
    y = sum(w, over=w) + w[:, 0] + zeros([h w])[:, 0]
    n = 3  # E0503
    longer = h + 1
    z = zeros([longer])
    h = 0.5
    return y * h  # E0206

fn loops(x: [n D], limit: float) -> ([D], int):
    state = zeros([D])
    steps = 0
    for t in n:
        for j in t:
            state = state + x[j] * x[t - j]
        steps = steps + 1
        if sum(state) > limit:
            break
    return state, steps

fn changing_type(x: [n D], p: Unit[n]) -> Unit[n]:
    y = x
    for t in n:  # E0501
        y = y[1:]
    z = x
    for t in n:  # E0501
        z = z to f16
    total = 0
    for t in n:  # E0501
        total = total + 0.5
    for t in n:
        p = p[:]
    return p  # E0305

fn leaving_a_loop(x: [n], count: int) -> []:
    for t in n:
        inner = x[t]
    a = inner  # E0201
    b = t  # E0201
    kept = x
    for t in n:  # E0501
        kept = kept[kept > 0]
    for t in count:  # E0402
        c = x[t] + missing  # E0201
    for v in x:  # E0302
        c = 1
    for n in 3:  # E0206
        c = rearrange(x, n -> n)
    for t in n:
        return x  # E0401
    break  # E0502
    continue  # E0502
    return x[0]

fn indices_in_loops(u: [n]) -> [n]:
    y = zeros([n])
    for t in n:
        if t > 0:
            y[t] = u[t - 1]
    for t in n:
        y[t] = u[t - 1]  # E0411
    return u

fn branches(x: [n], on: bool, rate: float) -> [n]:
    if on:
        y = x
    elif n > 3 & rate < 1:
        y = -x
    else:
        y = x * rate
    if any(y > 0): return y
    if n:
        return x
    else:
        return -x

fn leaving_a_branch(x: [n], on: bool) -> []:
    if on:
        one = x
        mixed = x
        kept = x[x > 0]
    else:
        mixed = x[1:]
        kept = x[x < 0]
    a = one  # E0201
    b = mixed  # E0501
    c = kept  # E0413
    if x > 0:  # E0302
        d = 1
    if x[0]:  # E0302
        d = 1
    return x[0]

fn half_returning(x: [n], on: bool) -> [n]:  # E0502
    if on:
        return x

fn unused(x: [n], ids: i64[m]) -> [n]:
    x as Pos
    relu(x)  # E0502
    x[ids]  # E0502
    x to i64  # E0502
    return x
    x = 1  # E0502

fn fresh_results(x: [n]) -> ([?k], [?k]):
    return x[x > 0], x[x < 0]  # E0401

fn any_size(x: [n]) -> [?k] = x

fn updates(x: [b n D], row: [D], ids: i64[m], t: int, p: Unit[n]) -> Unit[n]:
    y = x
    y[:, t] = row
    y[0, 1:, ::2] = 0
    y[..., -1] = x[..., 0]
    y[:, :t] = 0  # E0402
    a = row
    a[4:9] = 0  # E0411
    b2 = row
    b2[D] = 0  # E0411
    c = row
    c[ids] = row  # E0404
    d = row
    d[0] = row  # E0404
    e = row
    e[:] = row to f16  # E0303
    p[0] = 0
    return p  # E0305

fn indentation(x: [n]) -> [n]:
    y = (x
  + x)
    y = y
        |> relu
# A comment can stand anywhere.
    |> exp
    z = y
        z = y  # E0103
    if n:  # E0103
    while n  # E0102
        y = x
    return y
