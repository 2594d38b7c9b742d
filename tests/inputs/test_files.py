import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import samebits as sb
from samebits.inputs.loading import open_source
from samebits.inputs.prompts import read_prompts
from samebits.inputs.sample import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 5, 3), dtype=np.uint8)
PLANES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2).contiguous()


def read(path, channels=3):
    samples = list(open_source(path, InputSpec(channels)).read())
    return torch.stack([each.values["0"] for each in samples]), [each.label for each in samples]


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    for name, pixels in zip(("a.png", "b.PNG", "cats/é.png"), PIXELS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(png(pixels))
    (tmp_path / "._a.png").write_text("resource fork")
    (tmp_path / "notes.txt").write_text("stray")
    return tmp_path


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na.png,4\nb.PNG,5\ncats/é.png,6\n",
        "\ufeffFile;Label\r\na.png;4\r\n\r\nb.PNG;5\r\n;\r\ncats\\e\u0301.png;6",
        'My labels\n\nlabel, file,\n4.0, "a.png"\n5 , b.PNG\n6,./cats/é.png\n',
        "file\tlabel\na.png\t4.000000000000000000e+00\nb.PNG\t5\ncats/é.png\t6\n",
    ],
)
def test_a_folder_with_labels_as_people_save_them(folder, table):
    (folder / "labels.csv").write_text(table, newline="")
    pixels, labels = read(folder)
    assert torch.equal(pixels, PLANES)
    assert labels == [4, 5, 6]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"file,label\na.png,cat\n", "Line 2"),
        (b"file,label\na.png,1\n", "no row for b.PNG"),
        (b"file,label\na.png,1\na.png,2\n", "second label"),
        (b"a.png,1\n", "no header"),
        ("file,label\né.png,1\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_bad_labels_name_the_cause(folder, table, message):
    (folder / "labels.csv").write_bytes(table)
    with pytest.raises(sb.UsageError, match=message):
        read(folder)


def test_picture_variants_give_the_clean_pixels(tmp_path):
    clean, grey = Image.fromarray(PIXELS[0]), PIXELS[0, :, :, 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    clean.convert("RGBA").save(tmp_path / "0.png")
    clean.quantize(256, Image.Quantize.MAXCOVERAGE).save(tmp_path / "1.png")
    clean.convert("CMYK").save(tmp_path / "2.tif")
    clean.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "3.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "4.png")
    pixels, _ = read(tmp_path)
    assert torch.equal(pixels[:4], PLANES[:1].expand(4, -1, -1, -1))
    assert torch.equal(pixels[4], torch.from_numpy(grey).expand(3, -1, -1))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.npy", lambda file: np.save(file, PLANES.numpy())),
        ("x.npy", lambda file: np.save(file, PIXELS)),
        ("x.npy", lambda file: np.save(file, np.asfortranarray(PLANES.numpy()))),
        ("x.npz", lambda file: np.savez_compressed(file, images=PLANES.numpy(), y=np.arange(3))),
        ("x.safetensors", lambda file: save_file({"x": PLANES, "labels": torch.arange(3)}, file)),
        (
            "x.parquet",
            lambda file: pq.write_table(
                pa.table({"img": [{"bytes": png(each), "path": None} for each in PIXELS], "label": [0, 1, 2]}), file
            ),
        ),
    ],
)
def test_every_format_gives_the_same_samples_and_refuses_a_cut_file(tmp_path, name, write):
    write(file := tmp_path / name)
    pixels, labels = read(file)
    assert torch.equal(pixels, PLANES)
    assert labels == ([None] * 3 if name == "x.npy" else [0, 1, 2])
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(sb.UsageError, match="Cannot read"):
        read(file)


def test_several_arrays_are_keywords_and_float64_becomes_the_models_dtype(tmp_path):
    np.savez(tmp_path / "x.npz", b=np.full((20, 2), 3.0, ">f8"), a=np.ones((20, 2)))
    outputs = sb.run(lambda a, b: a - b, tmp_path / "x.npz")
    assert [(len(each), each.dtype, each[0, 0]) for each in outputs] == [
        (16, torch.float32, -2),
        (4, torch.float32, -2),
    ]


def test_columns_of_numbers_are_a_tables_features(tmp_path):
    pq.write_table(pa.table({"age": [1, 2], "weight": [0.5, 1.5], "label": [1, 0]}), tmp_path / "x.parquet")
    assert read(tmp_path / "x.parquet", None)[0].tolist() == [[1, 0.5], [2, 1.5]]


def test_mixed_sizes_run_in_batches_of_their_own(folder):
    (folder / "z.png").write_bytes(png(PIXELS[0, :4]))
    assert [len(each) for each in sb.run(nn.Conv2d(3, 2, 1), folder)] == [3, 1]


def test_pickles_empty_folders_and_broken_images_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]), allow_pickle=True)
    for path, message in ((tmp_path / "x.npy", "never pickles"), (tmp_path, "holds no images")):
        with pytest.raises(sb.UsageError, match=message):
            read(path)
    (tmp_path / "cut.png").write_bytes(png(PIXELS[0])[:60])
    with pytest.raises(sb.UsageError, match=r"Cannot read the image cut\.png"):
        read(tmp_path)


def test_a_folder_is_read_whole_and_once_or_refused(folder):
    (folder / "cats/back").symlink_to(folder)
    (folder / "a.png").rename(folder / "a.JFIF")
    assert torch.equal(read(folder)[0], PLANES)
    (folder / "cats/phone.HEIC").touch()
    with pytest.raises(sb.UsageError, match=r"cats/phone\.HEIC .* convert it"):
        read(folder)


def test_more_picture_variants_give_the_clean_pixels(tmp_path):
    grey = PIXELS[0, :, :, 0]
    Image.fromarray(grey).save(tmp_path / "0.bmp")
    Image.fromarray(grey).convert("LA").save(tmp_path / "1.png")
    Image.fromarray(grey).save(tmp_path / "2.gif")
    for name in ("3.TIFF", "4.pgm"):
        Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / name)
    for turn, undo in ((3, Image.Transpose.ROTATE_180), (8, Image.Transpose.ROTATE_270)):
        exif = Image.Exif()
        exif[0x0112] = turn
        for suffix in ("tif", "webp"):
            Image.fromarray(grey).transpose(undo).save(tmp_path / f"5-{turn}.{suffix}", exif=exif, lossless=True)
    assert torch.equal(read(tmp_path, 1)[0], torch.from_numpy(grey).expand(9, 1, -1, -1))
    Image.fromarray(grey.astype(np.int32)).save(tmp_path / "6.tif")
    with pytest.raises(sb.UsageError, match="unknown range"):
        read(tmp_path)


def test_files_beyond_the_limits_are_refused_from_their_headers(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 10000 9000 255 ")
    for name, shape, by_columns in (("b.npy", (1, 2**29), False), ("c.npy", (2**15, 2**15), True)):
        with (tmp_path / name).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": by_columns, "shape": shape})
    (tmp_path / "deep").joinpath(*"d" * 40).mkdir(parents=True)
    for name, message in (
        ("a.pgm", "80,000,000"),
        ("b.npy", "268,435,456"),
        ("c.npy", "Fortran"),
        ("deep", "32 folders"),
    ):
        with pytest.raises(sb.UsageError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "inside"), [("p.csv", "Prompt\r\nHi there"), ("p.txt", "Hi there"), ("p.jsonl", '{"prompt": "Hi there"}')]
)
def test_a_markdown_fence_around_prompts_is_no_prompt(tmp_path, name, inside):
    (tmp_path / name).write_text(f"\n```{name[2:]}\r\n{inside}\r\n```\r\n", newline="")
    (prompt,) = read_prompts(tmp_path / name, None)
    assert (prompt.text, prompt.name) == ("Hi there", f"line {3 + (name == 'p.csv')} of {name}")


@pytest.mark.parametrize("rows", ['"Never closed\nNext\nLast', '"One\nNext\n"Two', '"Hello" she said\nNext'])
def test_a_stray_quote_swallows_no_prompts(tmp_path, rows):
    (file := tmp_path / "p.csv").write_text('"My" title\nprompt\n"Two\nlines, ""quoted"" " \n5" wide\n')
    assert [each.text for each in read_prompts(file, None)] == ['Two\nlines, "quoted"', '5" wide']
    file.write_text(file.read_text() + rows)
    with pytest.raises(sb.UsageError, match="line 6 "):
        read_prompts(file, None)
