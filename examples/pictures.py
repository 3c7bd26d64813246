"""Labelled pictures, from a folder with one subfolder for each class, or scikit-learn's digits."""

import glob
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

Classes = dict[str, list[np.ndarray]]

# Pillow's own conversion clips these modes at 255, so most pictures would come out blank.
WHITE = {"I;16": 65535, "I;16B": 65535, "I;16L": 65535, "I": 65535, "F": 1}


def as_square(image: Image.Image, size: int) -> np.ndarray:
    """The middle of the picture as RGB bytes, with white where it is transparent."""
    if image.mode in WHITE:
        grey = np.clip(np.asarray(image) / WHITE[image.mode], 0, 1)
        image = Image.fromarray(np.uint8(np.round(grey * 255)))
    image = ImageOps.fit(image.convert("RGBA"), (size, size))
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"))


def read_picture(path: Path, size: int) -> np.ndarray:
    with Image.open(path) as image:
        image.draft(None, (2 * size, 2 * size))  # Decodes a large JPEG several times as fast.
        return as_square(ImageOps.exif_transpose(image), size)


def skip(path: Path, reason: object) -> None:
    tqdm.write(f"Skipped {path}: {reason}", file=sys.stderr)


def read_folder(folder: Path, size: int) -> Classes:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder. Give one with a subfolder for each class.")
    # Unlike `Path.glob`, this leaves out hidden files and folders, and follows links.
    paths = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)))
    classes: Classes = {p.name: [] for p in paths if len(p.parts) == 1 and (folder / p).is_dir()}
    files = [path for path in paths if not (folder / path).is_dir()]
    for file in tqdm(files, "Reading", unit="file"):
        if len(file.parts) == 1:
            skip(folder / file, "it is in no class's subfolder")
            continue
        try:
            classes[file.parts[0]].append(read_picture(folder / file, size))
        except Exception as error:  # Each of Pillow's decoders has its own errors for a bad file.
            skip(folder / file, error)
    for name in [name for name, pictures in classes.items() if not pictures]:
        skip(folder / name, "it holds no pictures")
        del classes[name]
    if len(classes) < 2:
        raise ValueError(
            f"{folder} needs two or more subfolders with pictures, one for each class, but it has "
            f"{f'only {next(iter(classes))!r}' if classes else 'none'}."
        )
    return classes


def read_digits(size: int) -> Classes:
    """The test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.

    It comes from the UCI Machine Learning Repository, and scikit-learn ships a copy.
    """
    from sklearn.datasets import load_digits  # Slow to import, and a folder does not need it.

    digits = load_digits()
    images = np.float32(digits.images / 16)
    return {
        str(digit): [as_square(Image.fromarray(x), size) for x in images[digits.target == digit]]
        for digit in digits.target_names
    }


def hold_out(labels: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on, and to hold out: a fifth of each class, but not its only picture."""
    training, held_out = [], []
    for label in np.unique(labels):
        rows = random.permutation(np.flatnonzero(labels == label))
        count = max(len(rows) // 5, 1) if len(rows) > 1 else 0
        held_out.extend(rows[:count])
        training.extend(rows[count:])
    if not held_out:
        raise ValueError("Each class has only one picture, so none can be held out. Add some more.")
    return np.array(training), np.array(held_out)
