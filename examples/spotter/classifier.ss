# The trained spotter as one function, for `classify.c`.
from spotter import Batch, Classes, Hidden, Patch, Tokens, Width, forward, pixels

devices cpu

## What `export.py` saves.
struct Weights:
    embedding: [Patch*Patch Width]
    token_up: [Tokens Hidden]
    token_down: [Hidden Tokens]
    channel_up: [Width Hidden]
    channel_down: [Hidden Width]
    classifier: [Width Classes]

## How likely each image is to show each shape.
fn classify(images: u8 Batch, w: Weights) -> [b Classes]:
    scores = forward(pixels(images), w.embedding, w.token_up, w.token_down, w.channel_up, w.channel_down, w.classifier)
    return softmax(scores, over=Classes)
