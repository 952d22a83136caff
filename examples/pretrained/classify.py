"""Says which of ImageNet's thousand classes an image file shows, with ViT."""

import argparse
import json
from pathlib import Path

import checkpoints
import numpy as np
import torch
from PIL import Image, ImageOps


def read_image(path: Path, side: int) -> torch.Tensor:
    """A batch of one image, upright, square, and with values from -1 to 1."""
    with Image.open(path) as image:
        square = ImageOps.exif_transpose(image).convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1)[None] / 127.5 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    folder = checkpoints.download("vit")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    try:
        images = read_image(options.image, config["image_size"]).to(options.device)
    except OSError as error:
        parser.error(str(error))
    program, weights = checkpoints.load("vit", folder, options.device)
    chances, classes = program.logits(images, weights)[0].softmax(0).topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {config['id2label'][str(number)]}")


if __name__ == "__main__":
    main()
