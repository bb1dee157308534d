from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tracker.errors import UsageError
from tracker.training._config import _data, _models
from tracker.training._config._augment import Jitter


def save(path, image=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (5, 7), "red")).save(path, **options)


def pictures(**counts):
    for folder, count in counts.items():
        for index in range(count):
            save(f"p/{folder.replace('_', '/')}/{index}.png")


def folder(**options):
    return _data.folder(path=Path("p"), size=4, **options)


def npz(options=None, **arrays):
    np.savez("d.npz", **arrays)
    return _data.npz(path=Path("d.npz"), **({"valid": 0} | (options or {})))


def test_a_split_is_stratified_seeded_and_disjoint():
    pictures(cat=20, dog=10, rare=1)
    data = folder(test=0.1)
    assert data.class_names == ["cat", "dog", "rare"]
    counts = [Counter(split.targets) for split in data[:3]]
    assert counts == [{0: 14, 1: 7, 2: 1}, {0: 4, 1: 2}, {0: 2, 1: 1}]
    assert len({path for split in data[:3] for path in split.paths}) == 31
    assert folder(test=0.1).valid.paths == data.valid.paths != folder(test=0.1, seed=1).valid.paths


def test_split_folders_share_the_training_labels():
    pictures(Train_cat=5, Train_dog=5, test_Dog=2)
    assert [Counter(split.targets) for split in folder()[:3]] == [
        {0: 4, 1: 4},
        {0: 1, 1: 1},
        {1: 2},
    ]
    pictures(val_dog=3)
    assert [len(split) for split in folder()[:3]] == [10, 3, 2]
    pictures(val_bird=1)
    with pytest.raises(UsageError, match="valid images of 'bird'; give it training images"):
        folder()


def test_train_can_be_a_class_and_classes_can_be_listed():
    pictures(car=2, train=2)
    assert folder().class_names == ["car", "train"]
    assert folder(classes=["train", "bus", "car"], valid=0).train.targets == [2, 2, 0, 0]


def test_stray_files_and_upper_case_extensions():
    pictures(a=1, b_deeper=1)
    save("p/a/SHOUT.JPG")
    save("p/.ipynb_checkpoints/x.png"), save("p/a/@eaDir/x.png"), save("p/__MACOSX/a/x.png")
    Path("p/empty").mkdir()
    for name in (".DS_Store", "a/.DS_Store", "a/Thumbs.db", "a/._0.png", "b/notes.txt"):
        Path("p", name).write_bytes(b"junk")
    data = folder(valid=0)
    assert data.train.paths == ["p/a/0.png", "p/a/SHOUT.JPG", "p/b/deeper/0.png"]
    assert data.classes == 2


def palette(**info):
    image = Image.new("P", (3, 9), 1)
    image.putpalette([0, 0, 0, 0, 255, 0])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("gray.png", Image.new("L", (9, 3), 51), (0.2, 0.2, 0.2)),
        ("bits.bmp", Image.new("1", (1, 1), 1), (1, 1, 1)),
        ("deep.png", Image.new("I;16", (6, 6), 13107), (0.2, 0.2, 0.2)),
        ("deep.tif", Image.new("I;16B", (6, 6), 0x3333), (0.2, 0.2, 0.2)),
        ("float.tif", Image.new("F", (6, 6), 0.25), (0.25, 0.25, 0.25)),
        ("palette.gif", palette(), (0, 1, 0)),
        ("clear.png", palette(transparency=1), (1, 1, 1)),
        ("alpha.png", Image.new("RGBA", (6, 6), (0, 0, 255, 51)), (0.8, 0.8, 1)),
        ("gray alpha.png", Image.new("LA", (6, 6), (0, 51)), (0.8, 0.8, 0.8)),
        ("print.tiff", Image.new("CMYK", (6, 6), (255, 0, 0, 0)), (0, 1, 1)),
    ],
)
def test_any_size_and_colour_mode(name, image, colour):
    save(f"p/a/{name}", image), save("p/b/0.png")
    pixels, _ = folder(valid=0).train[0]
    expected = torch.tensor(colour, dtype=torch.float32).view(3, 1, 1).expand(3, 4, 4)
    torch.testing.assert_close(pixels, expected)
    assert folder(valid=0, grayscale=True).train[0][0].shape == (1, 4, 4)


def test_a_photo_is_turned_upright():
    sideways, exif = Image.new("L", (64, 64)), Image.Exif()
    sideways.paste(255, (0, 0, 32, 64))
    exif[0x0112] = 6  # a quarter turn clockwise takes the white left half to the top
    save("p/a/photo.jpg", sideways, exif=exif), save("p/b/0.png")
    pixels, _ = folder(valid=0).train[0]
    assert pixels[:, 0].min() > 0.95 and pixels[:, 3].max() < 0.05


def test_unreadable_images_are_named():
    pictures(a=1, b=1)
    save("p/a/cut.jpg", Image.effect_noise((64, 64), 50))
    Path("p/a/cut.jpg").write_bytes(Path("p/a/cut.jpg").read_bytes()[:900])
    Path("p/b/page.png").write_text("<html>")
    with pytest.raises(UsageError, match=r"p/a/cut.jpg \(.*truncated.*p/b/page.png \(it is not in"):
        folder()
    with pytest.raises(UsageError, match=r"p/b/page\.png"):
        folder(check=False, valid=0).train[3]


def test_too_little_data():
    save("p/loose.png")
    with pytest.raises(UsageError, match="no subfolder with images"):
        folder()
    pictures(a=1, b=1)
    with pytest.raises(UsageError, match="too few examples for a valid split; set valid: 0"):
        folder()
    with pytest.raises(UsageError, match="leave nothing to train on"):
        folder(valid=0.5, test=0.5)


def test_npz_layouts():
    pixels = np.zeros((2, 5, 6, 3), np.uint8)
    pixels[1, 4, 2, 1] = 51
    data = npz(train_images=pixels, train_labels=[[0], [2]], X_val=pixels[:1], y_val=[1], notes=[1])
    x, y = data.train.tensors
    assert (x.shape, x[1, 1, 4, 2], y.tolist()) == ((2, 3, 5, 6), 0.2, [0, 2])
    assert (len(data.valid), data.test, data.classes) == (1, None, 3)
    assert npz(x=np.zeros((2, 5, 6), ">f8"), y=[0, 1]).train[0][0].shape == (1, 5, 6)


@pytest.mark.parametrize(
    ("y", "labels", "classes", "names"),
    [
        (["b", "a"], [1, 0], 2, ["a", "b"]),
        ([b"b", b"a"], [1, 0], 2, ["a", "b"]),
        ([1, -1], [1, 0], 2, ["-1", "1"]),
        ([True, False], [1, 0], 2, None),
        ([2.0, 0.0], [2, 0], 3, None),
        ([[0, 0, 1], [1, 0, 0]], [2, 0], 3, None),
        ([0.5, 2.0], [0.5, 2.0], None, None),
    ],
)
def test_npz_labels(y, labels, classes, names):
    data = npz(x=[1, 2], y=y)
    assert (data.train.tensors[1].tolist(), data.classes, data.class_names) == (
        labels,
        classes,
        names,
    )


def test_standardizing_uses_the_training_examples_alone():
    data = npz({"standardize": True}, x=[[1, 7], [5, 7]], y=[0, 1], x_test=[[9, 8]], y_test=[0])
    assert data.train.tensors[0].tolist() == [[-1, 0], [1, 0]]
    assert data.test.tensors[0].tolist() == [[3, 1]]


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [Trap()], "y": [0]}, "x in d.npz: it holds pickled objects"),
        ({"a": [1], "y": [0]}, "holds a, y; it needs x and y"),
        ({"x": [1], "images": [1], "y": [0]}, "two arrays are the train x"),
        ({"x": [1, 2], "y": [0]}, "2 train inputs and 1 labels"),
        ({"x": [[1, 1], [1, np.nan]], "y": [0, 1]}, "NaN or inf in row 1"),
        ({"x": ["a"], "y": [0]}, "it should be numbers"),
        ({"x": [[1]], "y": [0], "x_test": [[1, 2]], "y_test": [0]}, "different shapes"),
    ],
)
def test_a_faulty_npz(arrays, message):
    with pytest.raises(UsageError, match=message):
        npz(**arrays)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 37, 21), (3, 140, 140)])
def test_each_model_takes_any_picture(shape):
    models = [
        _models.linear(input_shape=shape, classes=5),
        _models.mlp(input_shape=shape, classes=5, hidden=(2, 3)),
        _models.cnn(input_shape=shape, classes=5, channels=(2, 3, 4)),
        _models.resnet(input_shape=shape, classes=5, channels=(2, 2, 3)),
    ]
    assert [model(torch.rand(2, *shape)).shape for model in models] == [(2, 5)] * 4


def test_the_default_resnet_is_resnet_18_with_a_smaller_first_kernel():
    with torch.device("meta"):
        model = _models.resnet(input_shape=(3, 224, 224), classes=1000)
    assert sum(p.numel() for p in model.parameters()) == 11_689_512 - 64 * 3 * (7 * 7 - 3 * 3)


def test_augmentation_stays_within_its_limits():
    torch.manual_seed(0)
    dots = torch.zeros(200, 1, 21, 41)
    dots[:, :, 10, 26] = 1

    def offsets(**limits):
        """Where each dot went, from the middle of its picture, in pixels down and across."""
        moved = Jitter(**{"shift": 0} | limits)(dots)[:, 0]
        moved /= moved.sum((1, 2), keepdim=True)
        return moved.sum(2) @ torch.arange(-10.0, 11), moved.sum(1) @ torch.arange(-20.0, 21)

    assert set(offsets(flip=True)[1].tolist()) == {-6, 6}
    down, across = offsets(shift=0.2)
    assert 3.9 < down.abs().max() <= 4.2 and 7.7 < (across - 6).abs().max() <= 8.2
    down, across = offsets(rotate=30)
    assert (down.hypot(across) - 6).abs().max() < 0.2 and 2.8 < down.abs().max() < 3.2
    assert offsets(zoom=0.5)[1].aminmax() == pytest.approx((3, 9), abs=0.3)
    brightness = Jitter(shift=0, brightness=0.2, contrast=0.9)(dots).sum((1, 2, 3))
    assert brightness.aminmax() == pytest.approx((0.8, 1.2), abs=0.02)
