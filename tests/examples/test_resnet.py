"""The picture example, on a tiny random ResNet."""

import json
import re
import sys

import finetune_resnet
import numpy as np
import pictures
import pytest
import safetensors.numpy
from PIL import Image
from resnet import Config, ResNet
from support import assert_close, documented

import cellax as cx

RUNS = {"finetune_resnet.py": documented("finetune_resnet.py")}
COLOURS = {"red": (220, 30, 30), "grün": (30, 200, 30), "deep blue": (20, 20, 200)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder as `timm` publishes it."""
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    inputs = {"input_size": [3, 16, 16], "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
    entries = {"architecture": "resnet18", "model_args": {"layers": [1, 1, 0, 0]}}
    entries |= {"num_classes": 5, "num_features": 32, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(entries))
    arrays = {}
    for path, cell in cx.cells(
        cx.lazy(lambda: ResNet(Config.from_folder(folder), cx.Rng(0)))
    ).items():
        if cell.ndim > 1:
            arrays[path] = np.float32(
                random.normal(size=cell.shape) * (len(cell) / cell.size) ** 0.5
            )
        elif cell.ndim:
            is_scale = path.endswith(("weight", "var"))
            arrays[path] = np.float32(random.uniform(-0.2, 0.2, cell.shape) + is_scale)
        else:
            arrays[path] = np.array(7, np.int64)
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return folder


def reference_logits(folder, x):
    w = safetensors.numpy.load_file(folder / "model.safetensors")

    def windows(x, size, stride, fill=0):
        padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[
            :, ::stride, ::stride
        ]

    def layer(x, conv, norm, stride):
        kernel = w[f"{conv}.weight"]
        y = np.einsum("bhwikl,oikl->bhwo", windows(x, kernel.shape[-1], stride), kernel)
        y = (y - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return y * w[f"{norm}.weight"] + w[f"{norm}.bias"]

    x = windows(layer(np.float64(x), "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((-2, -1))
    for stage, stride in enumerate([1, 2, 2, 2], 1):
        at = f"layer{stage}.0."
        y = layer(x, at + "conv1", at + "bn1", stride).clip(0)
        if stride > 1:
            x = layer(x, at + "downsample.0", at + "downsample.1", stride)
        x = (x + layer(y, at + "conv2", at + "bn2", 1)).clip(0)
    return x.mean((1, 2)) @ w["fc.weight"].T + w["fc.bias"]


def test_a_published_file_gives_the_logits_of_numpy(model):
    x = np.float32(np.random.default_rng(1).normal(size=(2, 37, 45, 3)))
    net = ResNet.from_folder(model)
    assert_close(cx.jit(lambda x: net(x, train=False))(x), reference_logits(model, x), 1e-4)


def fill(folder, count=5):
    random = np.random.default_rng(2)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for i in range(count):
            noisy = np.uint8(random.integers(-20, 20, (20 + i, 30, 3)) + colour)
            Image.fromarray(noisy).save(folder / name / f"{i}.{['png', 'JPG'][i % 2]}")


def finetune(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["finetune_resnet.py", *map(str, arguments)])
    finetune_resnet.main()


@pytest.mark.long
@pytest.mark.parametrize("shown", RUNS["finetune_resnet.py"], ids=" ".join)
def test_the_documented_commands_train_and_save(shown, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if shown:
        fill(tmp_path / shown[0])
        (tmp_path / shown[0] / "red/notes.txt").write_text("no picture")
    finetune(monkeypatch, *shown, "--model", model, "--steps", 150, "--rate", 0.05, "--size", 16)
    said = capsys.readouterr()
    accuracy = float(re.search(r"accuracy: ([\d.]+)%", said.out)[1])
    assert accuracy == 100 if shown else accuracy > 40
    assert not shown or re.search(r"Skipped .*notes\.txt", said.err)

    trained, classes = finetune_resnet.load_result("classifier.safetensors")
    assert classes == (sorted(COLOURS) if shown else list("0123456789"))
    published = safetensors.numpy.load_file(model / "model.safetensors")
    for path in ("conv1.weight", "bn1.running_mean"):
        has_stayed = np.allclose(cx.cells(trained)[path][...], published[path], atol=1e-5)
        assert has_stayed == ("--freeze" in shown)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rgba.png", lambda image, path: image.convert("RGBA").save(path)),
        ("palette.gif", lambda image, path: image.convert("P").save(path)),
        ("cmyk.jpg", lambda image, path: image.convert("CMYK").save(path, quality=98)),
        ("grey.bmp", lambda image, path: image.convert("L").save(path)),
        ("png.jpg", lambda image, path: image.save(path, "PNG")),
        ("16.png", lambda x, path: Image.fromarray(np.uint16(x.convert("L")) * 257).save(path)),
        ("phone.jpg", lambda x, path: x.rotate(90).save(path, quality=98, exif=turned_back())),
    ],
)
def test_a_picture_is_the_same_however_it_was_saved(name, save, tmp_path):
    clean = np.zeros((16, 16, 3), np.uint8)
    clean[:8], clean[8:, :8] = 204, 102
    save(Image.fromarray(clean), tmp_path / name)
    assert np.abs(np.int32(pictures.read_picture(tmp_path / name, 16)) - clean).max() <= 4


def turned_back():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def test_what_is_no_picture_of_a_class_is_named_and_skipped(tmp_path, capsys):
    fill(tmp_path, 2)
    (tmp_path / "red/cut.png").write_bytes((tmp_path / "red/0.png").read_bytes()[:200])
    for name in ("red/empty.jpg", "red/.DS_Store", "stray.png"):
        (tmp_path / name).touch()
    (tmp_path / "nothing").mkdir()
    classes = pictures.read_folder(tmp_path, 8)
    assert {name: len(found) for name, found in classes.items()} == dict.fromkeys(COLOURS, 2)
    skipped = re.findall(r"Skipped .*?([\w.]+): ", capsys.readouterr().err)
    assert sorted(skipped) == ["cut.png", "empty.jpg", "nothing", "stray.png"]


@pytest.mark.parametrize(
    ("count", "inside", "text"),
    [(1, ".", "only one picture"), (2, "red", "two or more subfolders"), (2, "no", "not a folder")],
)
def test_a_folder_that_cannot_serve_is_refused(count, inside, text, model, tmp_path, monkeypatch):
    fill(tmp_path, count)
    with pytest.raises(SystemExit, match=text):
        finetune(monkeypatch, tmp_path / inside, "--model", model)
