# An error in a signature hides none in the body, and brings none about.
dim D = 8

fn parameter(x: flot[b n], y: [m D]) -> [b n]:  # E0201
    a = sum(x, over=n) + zeros([b]) + repeat(y, m D -> m D n)
    c = y + y[:, :3]  # E0404
    return a + missing  # E0201

fn result(x: [n]) -> [m]:  # E0201
    y = x @ zeros([D D])  # E0409
    return x as [m]

fn two(
    x: f17[n],  # E0201
) -> [k n]:  # E0201
    return x as [n k]

fn variable[T: real](x: T[... n], y: [m]) -> T[... n]:  # E0306
    z = zeros(T[... n]) + (y to T)
    return sofmax(x, over=n)  # E0201

fn syntax(x: [n] y: [n], size: size) -> [n]:  # E0102
    a = x + y + zeros([n size])
    b = a +  # E0102
    return a + c  # E0201

fn caller(x: [n]) -> [n] = syntax(x, x, 1) + parameter(x) + result(x)
