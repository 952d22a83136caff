struct Cache(n, d):
    keys: [n d]
    values: [n d]

fn store(mut rows: [n d], row: [d], t: int) -> [d]:
    rows[t] = row
    return row

fn swap(mut a: [n], mut c: [n]):
    a, c = c, a

fn step(mut cache: Cache(n, d), row: [d]) -> [d]:
    for t in n:
        store(cache.keys, row, t)
    cache.values |> store(row, 0)
    swap(cache.keys[0], cache.values[0])
    return sum(cache.keys, over=n)

fn locals_can_be_passed(row: [d]) -> ([d], [4 d]):
    rows = zeros([4 d])
    return store(rows, row, 0) + store(rows, row, 1), rows

fn same_type_throughout(mut rows: [n d]):
    rows = rows * 2
    rows = rows[1:]  # E0401

fn overlapping(mut a: [n], mut cache: Cache(n, d)):
    swap(a, a)  # E0503
    step(cache, cache.keys[0])  # E0503

fn not_a_place(a: [n]):
    swap(a + 1, a)  # E0503

fn in_a_comprehension(mut rows: [n d], row: [d]) -> [n d] = [store(rows, row, t) for t in n]  # E0503
fn read_before(mut rows: [n d], row: [d]) -> [n d] = rows * 2 + store(rows, row, 0)  # E0503
fn read_inside(mut rows: [n d]) -> [d] = rows[0] * 2 |> store(rows, _, 1)
fn number(mut t: int) = t  # E0503
