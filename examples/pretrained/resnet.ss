# ResNet-50, for images of any size. The fields are named as the keys of its checkpoint are.
from std.nn import BatchNorm, Conv2d, Linear, batchnorm, conv2d, linear

dim Width = 64
dim Classes = 1000

struct Layer(i, o, k):
    convolution: Conv2d(i, o, k)
    normalization: BatchNorm(o)

struct Block(m):
    layer: (Layer(4*m, m, 1), Layer(m, m, 3), Layer(m, 4*m, 1))

## The first block of a stage, which changes the number of channels.
struct Entry(i, m):
    layer: (Layer(i, m, 1), Layer(m, m, 3), Layer(m, 4*m, 1))
    shortcut: Layer(i, 4*m, 1)

struct Three(i, m):
    layers: (Entry(i, m), Block(m), Block(m))

struct Four(i, m):
    layers: (Entry(i, m), Block(m), Block(m), Block(m))

struct Six(i, m):
    layers: (Entry(i, m), Block(m), Block(m), Block(m), Block(m), Block(m))

struct Encoder:
    stages: (Three(Width, Width), Four(4*Width, 2*Width), Six(8*Width, 4*Width), Three(16*Width, 8*Width))

struct Embedder:
    embedder: Layer(3, Width, 7)

struct Backbone:
    embedder: Embedder
    encoder: Encoder

struct Classifier:
    1: Linear(32*Width, Classes)

struct Model:
    resnet: Backbone
    classifier: Classifier

fn layer(x: [b i h w], p: Layer(i, o, 2*r + 1), s: size = 1) -> [b o h=((h - 1) // s + 1) w=((w - 1) // s + 1)]:
    return conv2d(x, p.convolution, stride=s, padding=r) |> batchnorm(p.normalization)

fn block(x: [b 4*m h w], p: Block(m)) -> [b 4*m h w]:
    return relu(x + (layer(x, p.layer[0]) |> relu |> layer(p.layer[1]) |> relu |> layer(p.layer[2])))

fn entry(x: [b i h w], p: Entry(i, m), s: size) -> [b 4*m h=((h - 1) // s + 1) w=((w - 1) // s + 1)]:
    y = layer(x, p.layer[0]) |> relu |> layer(p.layer[1], s) |> relu |> layer(p.layer[2])
    return relu(layer(x, p.shortcut, s) + y)

## A score for each class. Each channel of the images has ImageNet's mean taken away, and is divided by its deviation.
fn logits(images: [b 3 h w], p: Model) -> [b Classes]:
    x = layer(images, p.resnet.embedder.embedder, 2) |> relu |> max_pool(3, over=(h, w), stride=2, padding=1)
    first, second, third, fourth = p.resnet.encoder.stages
    at = first.layers
    x = entry(x, at[0], 1) |> block(at[1]) |> block(at[2])
    at = second.layers
    x = entry(x, at[0], 2) |> block(at[1]) |> block(at[2]) |> block(at[3])
    at = third.layers
    x = entry(x, at[0], 2) |> block(at[1]) |> block(at[2]) |> block(at[3]) |> block(at[4]) |> block(at[5])
    at = fourth.layers
    x = entry(x, at[0], 2) |> block(at[1]) |> block(at[2])
    return mean(x, over=(h, w)) |> linear(p.classifier.1)
