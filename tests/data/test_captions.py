import json

import numpy as np
import pytest
import torch

import geoattack as ga

Image = pytest.importorskip("PIL.Image")
CAPTIONS = {"a.jpg": ["one"], "b.png": ["two", "três", "four"], "c.jpg": ["five", "six"]}


@pytest.fixture
def folder(tmp_path):
    Image.new("L", (9, 5), 51).save(tmp_path / "a.jpg")
    Image.new("RGBA", (4, 7), (255, 0, 0, 255)).save(tmp_path / "b.png")
    Image.new("CMYK", (6, 6), (255, 0, 0, 0)).save(tmp_path / "c.jpg")
    return tmp_path


def coco(captions=CAPTIONS):
    annotations = [{"image_id": -i, "caption": text} for i, texts in enumerate(captions.values()) for text in texts]
    return {"images": [{"id": -i, "file_name": name} for i, name in enumerate(captions)], "annotations": annotations}


def karpathy(splits=("test", "val", "test"), **fields):
    images = [{"filename": name, "sentences": [{"raw": text} for text in texts]} for name, texts in CAPTIONS.items()]
    return {"images": [image | {"split": split} | fields for image, split in zip(images, splits, strict=True)]}


def read(folder, contents, split=None, images=None):
    (folder / "captions.json").write_text(json.dumps(contents, ensure_ascii=False), encoding="utf-8")
    return ga.data.read_captions(folder / "captions.json", images or folder, split)


def test_coco_files(folder):
    contents = coco()
    contents["annotations"].append(contents["annotations"].pop(1))
    data = read(folder, contents)
    assert data.texts == ["one", "três", "four", "two", "five", "six"]
    assert data.own == [range(1), range(1, 4), range(4, 6)]
    assert (data[2:].paths, data[2:].own) == ([folder / "c.jpg"], [range(2)])


def test_karpathy_files(folder):
    assert read(folder, karpathy()).texts == ["one", "five", "six"]
    assert read(folder, karpathy(filepath=folder.name), "val", folder.parent).paths == [folder / "b.png"]


def test_grey_rgba_and_cmyk_become_rgb(folder):
    colours = torch.tensor([[0.2, 0.2, 0.2], [1, 0, 0], [0, 1, 1]])
    torch.testing.assert_close(read(folder, coco()).pixels(4), colours[..., None, None].expand(3, 3, 4, 4))


def test_the_whole_picture_is_resized_as_the_authors_do(tmp_path):
    transforms = pytest.importorskip("torchvision.transforms")
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 70, 3), dtype=np.uint8))
    picture.save(tmp_path / "wide.png")
    expected = transforms.ToTensor()(transforms.Resize((24, 24), transforms.InterpolationMode.BICUBIC)(picture))
    assert torch.equal(ga.data.CaptionedImages([tmp_path / "wide.png"], ["noise"]).pixels(24)[0], expected)


@pytest.mark.parametrize(
    ("contents", "split", "message"),
    [
        (coco({"a.jpg": [], "gone.jpg": ["x"]}), None, "a.jpg has no caption; the image .*gone.jpg is missing"),
        (coco({f"{i}.jpg": ["x"] for i in range(13)}), None, "9.jpg is missing; and 3 more"),
        (coco({"a.jpg": [" "]}), None, "a.jpg has a caption that is blank"),
        (coco({"a.jpg": ["x"], "./a.jpg": ["y"]}), None, "a.jpg is listed twice"),
        (coco({"../a.jpg": ["x"]}), None, "outside the folder"),
        (coco() | {"annotations": [{"image_id": 7, "caption": "x"}]}, None, "image 7, which is not listed"),
        (coco() | {"annotations": [{"image_id": 0, "bbox": []}]}, None, "the field 'caption' is missing"),
        (coco() | {"images": coco()["images"] * 2}, None, "two images have the id 0"),
        (coco({}), None, "no images"),
        (coco(), "test", "one split already"),
        (karpathy(), "train", r"no split 'train', only \['test', 'val'\]"),
        ([1, 2], None, "neither a COCO caption file nor"),
    ],
)
def test_bad_annotations_are_named(folder, contents, split, message):
    with pytest.raises(ValueError, match=message):
        read(folder, contents, split)


def test_every_unreadable_picture_is_named(folder):
    (folder / "a.jpg").write_bytes(b"")
    (folder / "c.jpg").write_bytes((folder / "c.jpg").read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"a\.jpg.*c\.jpg"):
        read(folder, coco()).verify()
