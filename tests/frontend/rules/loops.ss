fn conditions(x: [n], limit: int) -> [n]:
    while x > 0:  # E0302
        x = x + missing  # E0201
    y = zeros([n])
    while limit > 0:  # E0501
        y = y[1:]
    while (limit > 0) & true:
        limit -= 1
    return zeros([n])

fn endless(x: [n]) -> [n]:
    while true:
        if all(x < 1):
            return x
        x /= 2
    x = x  # E0502

fn may_be_left(x: [n]) -> [n]:  # E0502
    while true:
        if n == 0:
            break
        return x

fn fresh_from_a_loop(x: [n]) -> [?k]:
    for i in n:
        return x[x > i]  # E0413
    return x

fn continuing(x: [n]) -> [n]:
    y = x
    for i in n:  # E0501
        if i > 2:
            y = y[1:]
            continue
    for i in n:
        if i == 0:
            continue
        x[i] += x[i - 1]
        continue
        x = x  # E0502
    return x

fn ranges(x: [n], t: int, rate: float) -> [n]:
    for i in range(1, n, 0):  # E0304
        a = i
    for i in range():  # E0301
        a = i
    for i in range(n, step=2):  # E0301
        a = i
    for i in range(rate):  # E0302
        a = i
    for i in range(n, 0, -1):
        a = x[i]  # E0411
    for i in range(t, n):
        a = x[:i]  # E0402
    for i in range(t):
        a = x[:i]
    return [x[i] for i in range(n)]

fn augmented(x: [n], y: [m], k: size) -> [n]:
    k += 1  # E0503
    x + x += 1  # E0503
    unset += 1  # E0201
    y += x  # E0404
    return x

# These words are still names.
fn range(while: [continue], range: int) -> [continue]:
    while: [continue] = while + range
    while[1:] = while[:-1]
    while -= continue
    for i in range(range):
        while *= 2
    return while
