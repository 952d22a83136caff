def plain(x: [b n]) -> [b n]:
    return x

fn typed(x: Tensor) -> [] = sum(x)

fn habits(x: [b n], w: [n n], flag: bool) -> [b n]:
    """Scores."""
    a = softmax(x, dim=-1)
    a = sum(x, axis=1)
    a = sum(x, over=n, keepdim=true)
    a = x / x.shape[0]
    a = x / x.shape[-1]
    a = x / x.size(1)
    a = rearrange(x, "b n -> n b")
    a = einsum("bi,ij->bj", x, w)
    a = torch.nn.functional.relu(x)
    a = x.exp()
    a = x.half()
    a = x @ w.T
    a = max(x, 0)
    a = zeros(b, n)
    a = zeros([b n], dtype=f16)
    a = x if flag else -x
    a = (x > 0) and (x < 1)
    a = range(n)
    return x
