dim S = 8

fn corner(photo: [h w]) -> [S S] = photo[:S, :S]
fn mix(a: [b S], c: [m S]) -> [b S] = a + c
fn lookup(table: [v S], ids: Index(v)[n]) -> [n S] = table[ids]
fn shifted(table: [v S], ids: Index(v)[n]) -> [n S] = lookup(table, ids + 1)
fn total(x: [b S]) -> [] = sum(x)
fn any_width(x: [b w]) -> [] = total(x)
fn windows(x: [n]) -> [?k S] = rearrange(x, (g S) -> g S)
