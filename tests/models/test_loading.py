import pytest
import timm
import torch
import transformers
from PIL import Image

import samebits as sb

SOURCE = """
from torch import nn
instance = nn.Linear(3, 2)
def factory(): return nn.Linear(3, 2)
def function(x): return x[:, :2]
class Net(nn.Linear):
    def __init__(self): super().__init__(3, 2)
number = 3
"""


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    pixels = torch.randint(256, (90, 120, 3), dtype=torch.uint8).numpy()
    Image.fromarray(pixels).save(tmp_path / "photos/a.png")
    return tmp_path / "photos/a.png"


@pytest.mark.parametrize("name", ["instance", "factory", "function", "Net"])
def test_a_file_may_name_a_module_a_factory_or_a_function(tmp_path, name):
    (tmp_path / "net.py").write_text(SOURCE)
    assert sb.run(f"{tmp_path}/net.py:{name}", torch.ones(4, 3)).shape == (4, 2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}/net.py:absent", "defines no 'absent'"),
        ("{}/net.py:number", "not a model"),
        ("{}/other.py:net", "does not exist"),
        ("weights.pt", "is not a model"),
        ("timm:no_such_net", "timm has no model"),
    ],
)
def test_a_bad_model_says_how_to_fix_it(tmp_path, spec, message):
    (tmp_path / "net.py").write_text(SOURCE)
    with pytest.raises(sb.UsageError, match=message):
        sb.load_model(spec.format(tmp_path))


def test_a_hugging_face_folder_brings_its_preprocessing_and_no_pickle_is_read(tmp_path, photo):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6])
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    expected = model(**processor(Image.open(photo), return_tensors="pt")).logits
    torch.testing.assert_close(sb.run(tmp_path, photo.parent)[0].logits, expected)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(sb.UsageError, match="safetensors"):
        sb.load_model(tmp_path)


def test_a_timm_model_brings_its_preprocessing(photo):
    try:
        module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    assert torch.equal(sb.run("timm:resnet18.a1_in1k", photo)[0], module(transform(Image.open(photo))[None]))
