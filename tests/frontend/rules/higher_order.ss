fn plus(a: [...], b: [...]) -> [...] = a + b
fn longer(a: [d], b: [d]) -> [2*d] = concat(a, b)
fn bounded(a: Unit[], b: Unit[]) -> [] = a + b
fn pairs(a: [], b: [], c: [], d: []) -> ([], []) = a, d
fn lopsided(a: [... d], b: [e ...]) -> [... d] = a

fn changing(mut a: [], b: []) -> []:
    a += b
    return a

fn scans(x: [n m], y: [m], p: Unit[n], z: [n m m]) -> [n m]:
    a = scan(x, plus)  # E0308
    a = scan(plus, x)  # E0301
    a = scan(plus, x, x, over=n)  # E0308
    a = scan(longer, x, over=n)  # E0401
    a = scan(bounded, p)  # E0305
    a = scan(pairs, y, p)  # E0404
    a = scan(changing, y)  # E0308
    a = scan(lopsided, z, over=n)  # E0308
    a = scan(plus, y to f16)  # E0303
    return x |> scan(plus, _, over=m)

struct Pair(d):
    a: [d]
    b: [d d]

struct Other:
    a: [2]

fn rows(x: [n]) -> [n] = x
fn total(x: [...]) -> [] = sum(x)
fn number(x: [...]) -> int = 1
fn noisy(a: [], b: []) -> [] = a + b + uniform([])
fn random_scan(x: [n]) -> [n] = scan(noisy, x)  # E0308

fn walks(p: Pair(d), q: Pair(3), other: Other, many: Other[n], x: [d]) -> Pair(d):
    a = each(plus, x, x)  # E0308
    a = each(number, p)  # E0308
    a = each(plus, p, other)  # E0302
    a = each(plus, p, q)  # E0401
    a = each(rows, p)  # E0401
    a = each(total, p)  # E0401
    a = each(rows, many)  # E0417
    return each(plus, p, p)
