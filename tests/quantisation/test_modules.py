import copy

import numpy as np
import pytest
import torch
from quantised_modules import TORCHAO, HandWritten, hand_written, rounded, save_quantised, with_torchao
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_text import build_model, build_tokenizer
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

import samebits as sb
from samebits.inputs.call import Call
from samebits.quantisation.matching import match_layers
from samebits.quantisation.readers import open_quantised
from samebits.quantisation.tracing import trace_layers

pytestmark = pytest.mark.filterwarnings("ignore:torch.(ao.quantization|quantize_per_tensor)")
PROMPTS = ["bab dak gim", "a kol lum nat pes", "rid sot", "tub bag dek"]


@pytest.fixture
def net():
    layers = nn.Linear(64, 96), nn.ReLU(), nn.LayerNorm(96), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 16)
    return nn.Sequential(*layers).eval()


@pytest.fixture
def x():
    return torch.randn(64, 64)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("checkpoints") / "float", build_tokenizer()
    build_model(tokenizer, "llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def compared(model, served, inputs, dtype=None):
    return sb.compare(model, inputs, on=["eager", sb.Backend.from_callable(served, dtype=dtype)], new_tokens=4)


def side(result):
    return result.pairs[0].second


def causes(result):
    return [(cause.name, cause.where) for cause in result.causes]


def assert_sound(result, format):
    assert (result.verdict, side(result).format) == ("quantisation", format), side(result)
    assert [answer.status for answer in side(result).questions.values()] == ["answered", "answered"]


class TestHonest:
    @pytest.mark.parametrize("way", TORCHAO)
    def test_torchao_needs_no_declaration(self, net, x, way):
        assert_sound(compared(net, with_torchao(net, way), x), way.split()[0])

    def test_the_packed_int4_kernel(self, net, x):
        assert_sound(compared(net, with_torchao(net, PrototypeInt4WeightOnlyConfig(32)), x), "int4")

    def test_pytorchs_own_dynamic_quantisation(self, net, x):
        assert_sound(compared(net, torch.ao.quantization.quantize_dynamic(net), x), "int8")

    def test_in_bfloat16(self, net, x):
        net = net.bfloat16()
        assert_sound(compared(net, with_torchao(net, "int8 dynamic"), x.bfloat16()), "int8")

    def test_inside_a_wrapper(self, net, x):
        assert_sound(compared(net, nn.Sequential(with_torchao(net, "int8"), nn.Identity()), x), "int8")

    def test_factors_moved_from_a_norm_into_the_next_layer(self, net, x):
        smoothed, factors = copy.deepcopy(net), torch.rand(96) + 0.5
        smoothed[2].weight.data /= factors
        smoothed[3].weight.data *= factors
        assert_sound(compared(net, with_torchao(smoothed, "int8"), x), "int8")

    def test_named_on_the_command_line(self, command, tmp_path, x):
        (tmp_path / "nets.py").write_text(
            "import torch\nfrom quantised_modules import with_torchao\ntorch.manual_seed(0)\n"
            "net = torch.nn.Linear(64, 8).eval()\nserved = with_torchao(net, 'int8')\n"
        )
        np.save(tmp_path / "x.npy", x.numpy())
        sides = "--on", "eager", "--on", "python:call=nets.py:served"
        assert "quantisation" in command("compare", "nets.py:net", "x.npy", *sides)[1].lower()
        code, _, error = command("compare", "nets.py:served", "x.npy", "--on", "eager", "--on", "eager")
        assert code == 2 and "python:call=nets.py:served" in error


class TestMistakes:
    def test_given_as_the_model_it_is_refused(self, net, x):
        for served in (with_torchao(net, "int8"), torch.ao.quantization.quantize_dynamic(net)):
            with pytest.raises(sb.UsageError, match=r"give the float model as MODEL.*from_callable"):
                sb.compare(served, x, on=["eager", "eager"])

    @pytest.mark.parametrize("way", TORCHAO)
    def test_scales_that_are_a_quarter_off(self, net, x, way):
        served = with_torchao(net, way)
        served[3].weight.scale *= 1.25
        assert causes(compared(net, served, x)) == [("weights", "3")]

    def test_declared_as_a_float_precision(self, net, x):
        fault = side(compared(net, with_torchao(net, "int8"), x, "bf16")).fault
        assert fault.kind == "precision" and "drop dtype=" in fault.message

    def test_shifted_groups(self, net, x):
        served = with_torchao(net, "int4")
        served[3].weight.qdata = served[3].weight.qdata.roll(32, 1)
        assert causes(compared(net, served, x)) == [("weights", "3")]

    def test_a_missing_bias(self, net, x):
        served = with_torchao(net, "int4")
        served[3].bias = None
        assert causes(compared(net, served, x)) == [("weights", "3")]

    def test_a_parameter_that_was_not_quantised_must_be_the_models(self, net, x):
        served = with_torchao(net, "int4")
        served[2].weight.data[5] *= 1.01
        assert causes(compared(net, served, x)) == [("weights", "2.weight")]

    def test_other_code_between_sound_layers(self, net, x):
        served = with_torchao(net, "int4")
        served[1] = nn.LeakyReLU(0.02)
        assert compared(net, served, x).verdict == "fault"

    def test_a_static_range_from_other_data(self, net, x):
        def calibrated(largest):
            scale = torch.tensor([[largest / 127]])
            config = ao.Int8StaticActivationInt8WeightConfig(scale, granularity=ao.PerTensor())
            return with_torchao(net, config, filter_fn=lambda module, name: name == "0")

        assert_sound(compared(net, calibrated(4.5), x), "int8")
        assert causes(compared(net, calibrated(255), x)) == [("calibration", "the input of 0")]

    def test_a_kernel_that_does_not_compute_what_the_weights_say(self, net, x):
        # torchao's int8 kernel for one scale in each row takes the zero points for zero.
        net[0].weight.data += 0.01
        served = with_torchao(net, "int8")
        asymmetric = ao.Int8Tensor.from_hp(net[0].weight.detach(), ao.PerRow(), ao.MappingType.ASYMMETRIC)
        served[0].weight = nn.Parameter(asymmetric, False)
        result = compared(net, served, x)
        assert result.verdict == "fault" and "a layer, 0," in side(result).fault.message
        assert side(result).questions["runtime"].status == "failed"


class TestHandWritten:
    @pytest.mark.parametrize(
        "options", [{}, {"activations": "dynamic"}, {"activations": 0.04}, {"bits": 4, "group": 32}]
    )
    def test_its_layers_are_found_by_running_them(self, net, x, options):
        served, format = hand_written(net, **options), f"int{options.get('bits', 8)}"
        assert_sound(compared(net, served, x, format), format)
        served[3].scale *= 1.25
        assert causes(compared(net, served, x, format)) == [("weights", "3")]

    def test_convolutions(self):
        layers = nn.Conv2d(3, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=2), nn.Flatten()
        net, x = nn.Sequential(*layers).eval(), torch.randn(32, 3, 8, 8)
        served = hand_written(net, activations="dynamic")
        assert_sound(compared(net, served, x, "int8"), "int8")
        served[2].levels = served[2].levels.roll(1, 2)
        assert causes(compared(net, served, x, "int8")) == [("weights", "2")]

    def test_weights_rounded_in_place(self, net, x):
        served = copy.deepcopy(net)
        for layer in (served[0], served[3]):
            layer.weight.data = torch.mul(*rounded(layer.weight, 4, 32)).view_as(layer.weight)
        assert_sound(compared(net, served, x, "int4"), "int4")
        assert compared(net, served, x, "int8").verdict == compared(net, served, x).verdict == "fault"

    def test_a_hook_that_cannot_round_zeros(self, net, x):
        def round_input(_, args):
            step = args[0].abs().max() / 127
            return (args[0] / step).round() * step

        served = hand_written(net)
        served[0].register_forward_pre_hook(round_input)
        assert_sound(compared(net, served, x, "int8"), "int8")

    def test_a_range_from_other_data(self, net, x):
        served = hand_written(net, activations=0.04)
        served[0] = HandWritten(net[0], activations=2.0)
        assert causes(compared(net, served, x, "int8")) == [("calibration", "the input of 0")]

    def test_a_layer_that_no_weight_explains_is_not_cleared(self, net, x):
        served = hand_written(net)
        served[3] = nn.Sequential(served[3], nn.ReLU())
        result = compared(net, served, x, "int8")
        assert result.verdict == "inconclusive" and " 3 " in side(result).doubt


class TestUnknownFormats:
    @pytest.mark.parametrize("declared", [None, "int4"])
    def test_another_width_is_inconclusive_by_name(self, net, x, declared):
        result = compared(net, with_torchao(net, ao.IntxWeightOnlyConfig(torch.int6)), x, declared)
        assert result.verdict == "inconclusive" and "torchao's int6" in side(result).doubt

    def test_a_librarys_other_layer_is_inconclusive_by_name(self, x):
        class Reader(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.GRUCell(64, 8)

            def forward(self, x):
                return self.cell(x)

        net = Reader().eval()
        result = compared(net, torch.ao.quantization.quantize_dynamic(net), x)
        assert result.verdict == "inconclusive" and "GRUCell" in side(result).doubt


class TestLanguageModels:
    @pytest.mark.parametrize("way", ["int8 dynamic", "int4 W4A16", "fp8 FP8_DYNAMIC", "fp8 blocks"])
    def test_a_checkpoint_scores_and_decodes(self, language_model, way):
        served = f"python:call={save_quantised(language_model, way)}"
        assert_sound(sb.compare(language_model, PROMPTS, on=["eager", served], new_tokens=4), way.split()[0])

    @pytest.mark.parametrize("way", ["int8", "int4 W4A16", "fp8 blocks"])
    def test_a_wrong_scale_in_a_checkpoint_is_traced(self, language_model, way):
        file, layer = save_quantised(language_model, way) / "model.safetensors", "model.layers.1.mlp.up_proj"
        with safe_open(file, "pt") as stored:
            header = stored.metadata()
        tensors = load_file(file)
        (key,) = (key for key in tensors if key.startswith(layer) and "scale" in key)
        save_file(tensors | {key: tensors[key] * 1.25}, file, header)
        result = sb.compare(language_model, PROMPTS, on=["eager", f"python:call={file.parent}"], new_tokens=4)
        assert causes(result) == [("weights", layer)]

    def test_a_mistake_is_traced_to_its_layer(self, language_model):
        model = sb.load_model(language_model)
        served = with_torchao(model.module, "int4")
        served.model.layers[1].mlp.down_proj.weight.zero_point += 1
        assert causes(compared(model, served, PROMPTS)) == [("weights", "model.layers.1.mlp.down_proj")]


class TestKeepingInFloat:
    @pytest.mark.parametrize(("way", "argument"), [("int4 W4A16", "ignore"), ("fp8 blocks", "modules_to_not_convert")])
    def test_a_checkpoints_recipe_also_names_what_was_in_float(self, language_model, way, argument):
        served = sb.Backend.parse(f"python:call={save_quantised(language_model, way)},dtype={way.split()[0]}")
        opened, layer = open_quantised(served, sb.load_model(language_model)), "model.layers.1.mlp.up_proj"
        assert opened.recipe([layer]) == f"{argument}={[layer, 'lm_head']}"

    @pytest.mark.parametrize("library", ["torchao", "torch.ao"])
    def test_the_recipe_makes_the_module_that_samebits_ran(self, net, x, tmp_path, library):
        def quantised(**options):
            if library == "torchao":
                return with_torchao(net, "int4", **options)
            return torch.ao.quantization.quantize_dynamic(net, **options)

        opened = open_quantised(sb.Backend.from_callable(quantised()), sb.load_model(net))
        matches = match_layers(opened.layers, trace_layers(net, Call((x,), {}))[0]).matches
        ran = opened.with_float(matches[1:2], tmp_path).options["call"]
        made = quantised(**eval(f"dict({opened.recipe(['3'])})", {"torch": torch}))
        assert torch.equal(ran(x), made(x)) and not torch.equal(ran(x), quantised()(x))
