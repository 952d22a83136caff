"""Trains the spotter, and saves what `classify.c` reads: the weights, and a new image of each shape.

Usage: python export.py FOLDER
"""

import sys
from pathlib import Path

from drawing import SHAPES, SIDE, draw
from train import Spotter, train

import shapescript

classifier = shapescript.load(Path(__file__).with_name("classifier.ss"))
folder = Path(sys.argv[1])
train(model := Spotter())
shapescript.save_weights(folder / "weights.safetensors", classifier.Weights(*model.weights), classifier.Weights)

pictures, labels = draw(64, seed=0)
for label, shape in enumerate(SHAPES):
    picture = pictures[labels == label][0]
    (folder / f"{shape}.pgm").write_bytes(f"P5 {SIDE} {SIDE} 255\n".encode() + picture.numpy().tobytes())
