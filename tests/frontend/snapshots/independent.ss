dim D = 8
dim Half = D / 3
dim Rows = [r D]

struct Broken:
    weight: [D unknown]

fn uses_broken(x: [Half], p: Broken) -> [Half] = x

fn unclosed(x: [n]) -> [n] = relu(x

fn several(q: [n D], k: [m D], flag: bool) -> [n]:
    scores = einsum(q, kk: n D, j D -> n j)
    follows = softmax(scores, over=j) + zeros([j])
    both = missing + (q + k)
    if flag:
        y = q +
    else:
        y = unclosed(q[:, 0]) to f17
    z = q as Rows
    return y + follows + both

fn caller(x: [n D]) -> [n] = several(x, x, true)
