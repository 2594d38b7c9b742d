"""Make the demo's files again: python -m samebits.demo.train [FOLDER WITH THE IDX FILES]"""

import sys
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from samebits import ambient, demo
from samebits.inputs import idx
from samebits.models.training import train

SHIPPED_IMAGES = 256


def main(folder: Path) -> None:
    with ambient.seeded(0):
        module = train(demo.network(), *idx.fashion_mnist(folder, train=True), epochs=5)
        images, labels = idx.fashion_mnist(folder, train=False)
        print(f"Test accuracy: {(module(images / 255).argmax(1) == labels).float().mean():.2%}")
    save_file(module.state_dict(), demo.WEIGHTS)
    np.savez_compressed(demo.IMAGES, images=images[:SHIPPED_IMAGES].numpy(), labels=labels[:SHIPPED_IMAGES].numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else idx.FOLDER)
