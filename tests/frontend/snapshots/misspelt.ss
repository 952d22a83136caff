dim Width = 8

struct Layer:
    weight: [Width Width]

fn project(tokens: [batch Width], layer: Layer) -> [batch Width]:
    a = tokns @ layer.weight
    b = tokens @ layer.wieght
    c = sofmax(tokens, over=Width)
    d = softmax(tokens, over=width)
    e = layer_norm(tokens, over=Width, epss=0.1)
    f = zeros([bacth Width])
    return tokens to f23
