# A small MLP-Mixer that tells four shapes apart in 16 × 16 images.
devices cpu, cuda

## An image's height and width.
dim Side = 16
## A patch's height and width.
dim Patch = 4
dim Grid = Side / Patch
## Tokens in an image: one for each patch.
dim Tokens = Grid * Grid
dim Width = 32
## The hidden width of both mixing layers.
dim Hidden = 64
dim Classes = 4

dim Batch = [b 1 Side Side]
dim Sequence = [b Tokens Width]

fn tokenise(images: Batch, embedding: [Patch*Patch Width]) -> Sequence:
    return images
        |> rearrange(b 1 (row y) (column x) -> b (row column) (y x), y=Patch, x=Patch)
        |> matmul(embedding)

## Lets every token see the others, one channel at a time.
fn across_tokens(x: Sequence, up: [Tokens Hidden], down: [Hidden Tokens]) -> Sequence:
    hidden = layer_norm(x, over=Width) |> einsum(up: b Tokens Width, Tokens Hidden -> b Hidden Width)
    return x + einsum(gelu(hidden), down: b Hidden Width, Hidden Tokens -> b Tokens Width)

## Works on each token by itself.
fn across_channels(x: Sequence, up: [Width Hidden], down: [Hidden Width]) -> Sequence:
    return x + gelu(layer_norm(x, over=Width) @ up) @ down

## One score for each class, for each image.
fn forward(
    images: Batch,
    embedding: [Patch*Patch Width],
    token_up: [Tokens Hidden],
    token_down: [Hidden Tokens],
    channel_up: [Width Hidden],
    channel_down: [Hidden Width],
    classifier: [Width Classes],
) -> [b Classes]:
    return tokenise(images, embedding)
        |> across_tokens(token_up, token_down)
        |> across_channels(channel_up, channel_down)
        |> layer_norm(over=Width)
        |> mean(over=Tokens)
        |> matmul(classifier)

## Bytes, as images are stored, to the floats that `forward` takes.
fn pixels(images: u8 Batch) -> Unit Batch = images to Unit

## Drops the images in which nothing is drawn. How many remain is known only at run time.
fn drawn(images: Unit Batch, threshold = 0.5) -> Unit[?k 1 Side Side]:
    return images[reduce(images, b 1 y x -> b, max) > threshold]
