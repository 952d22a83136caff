"""Says which of ImageNet's thousand classes an image file shows, with ViT or ResNet-50."""

import argparse
import json
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
import torch
from PIL import Image, ImageOps


def read_image(path: Path, settings: dict[str, Any]) -> torch.Tensor:
    """A batch of one upright, square image, scaled as the checkpoint's `preprocessor_config.json` asks."""
    side, kept = settings["size"], settings.get("crop_pct")
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    if kept is None:
        square = image.resize((side, side), Image.Resampling.BILINEAR)
    else:
        square = ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC, bleed=(1 - kept) / 2)
    mean, deviation = (torch.tensor(settings[key]) for key in ("image_mean", "image_std"))
    return ((torch.from_numpy(np.array(square)) / 255 - mean) / deviation).permute(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--model", choices=["vit", "resnet"], default="vit")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    folder = checkpoints.download(options.model)
    config, settings = (json.loads((folder / f"{x}config.json").read_bytes()) for x in ("", "preprocessor_"))
    try:
        images = read_image(options.image, settings).to(options.device)
    except OSError as error:
        parser.error(str(error))
    program, weights = checkpoints.load(options.model, folder, options.device)
    chances, classes = program.logits(images, weights)[0].softmax(0).topk(5)
    for chance, number in zip(chances.tolist(), classes.tolist(), strict=True):
        print(f"{chance:6.1%}  {config['id2label'][str(number)]}")


if __name__ == "__main__":
    main()
