import json
import shutil
import socket
from unittest import mock

import huggingface_hub
import peft
import pytest
import torch
import transformers
from quantised_modules import COMPRESSED, TORCHAO, save_quantised
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_text import SIZES, build_model, build_tokenizer

import samebits as sb
from samebits.models.copying import private_copy
from samebits.models.hf import load_pretrained
from samebits.models.loading import load_served
from samebits.models.vetting import vetted

TOKENS = torch.tensor([[5, 9, 30, 7]])
KERNEL = "someone/kernel"


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    """No test here may open a connection, look a host up or unpickle. An attempt fails, and then fails the test."""
    alarm = mock.Mock(side_effect=OSError("blocked by the test"))
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo"), (torch, "load")):
        monkeypatch.setattr(owner, name, alarm)
    yield
    alarm.assert_not_called()


@pytest.fixture(scope="module")
def tokenizer():
    return build_tokenizer()


@pytest.fixture
def save(tokenizer, tmp_path):
    def save(family="llama", auto=transformers.AutoModelForCausalLM, name="model", **options):
        model = build_model(tokenizer, family, auto)
        model.save_pretrained(tmp_path / name, **options)
        tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Publishes a folder in a Hub cache of the test's own, which the client reads offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(folder, commit):
        repository = tmp_path / "cache/models--org--base"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    return publish


def change(file, **settings):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


def change_weights(file, edit):
    save_file(edit(load_file(file)), file, {"format": "pt"})


def without_output_layer(stored):
    return {key: tensor for key, tensor in stored.items() if "lm_head" not in key}


def train_adapter(model, folder, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    adapted.save_pretrained(folder)
    return adapted


class TestUntrustedSettings:
    @pytest.mark.parametrize(
        ("file", "settings", "named"),
        [
            ("config.json", {"transformers_weights": "adapter_model.bin"}, "adapter_model.bin"),
            ("config.json", {"transformers_weights": "../other.safetensors"}, "outside"),
            ("config.json", {"attn_implementation": KERNEL}, "attn_implementation"),
            ("config.json", {"attn_implementation": "flash_attention_3"}, "attn_implementation"),
            ("config.json", {"_attn_implementation_internal": KERNEL}, "attn_implementation"),
            ("config.json", {"attn_implementation": {"": "eager", "text_config": KERNEL}}, "attn_implementation"),
            ("config.json", {"text_config": {"experts_implementation": "sonicmoe"}}, "experts_implementation"),
            ("config.json", {"quantization_config": {"quant_method": "eetq"}}, "eetq"),
            ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "auto_map"),
            ("config.json", {"backbone": "someone/backbone"}, "backbone"),
            ("config.json", {"vision_config": {"architecture": "hf-hub:someone/net"}}, "architecture"),
            ("config.json", {"model_args": {"checkpoint_path": "weights.pt"}}, "checkpoint_path"),
            ("config.json", {"configuration_files": ["config.1.0.0.json"]}, "configuration_files"),
            ("generation_config.json", {"custom_generate": "someone/loop"}, "custom_generate"),
            ("tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["a.B"]}}, "auto_map"),
            ("special_tokens_map.json", {"gguf_file": "model.gguf"}, "gguf_file"),
        ],
    )
    def test_a_request_for_code_or_another_file_is_refused_by_name(self, save, file, settings, named):
        change((folder := save()) / file, **settings)
        with pytest.raises(sb.UsageError, match=named):
            sb.load_model(folder)

    @pytest.mark.parametrize("shard", ["a.bin", "../model/model.safetensors", "/weights.safetensors"])
    def test_a_shard_is_a_safetensors_file_in_the_folder(self, save, shard):
        folder = save(max_shard_size="50KB")
        assert sb.load_model(folder).module(TOKENS).logits.isfinite().all()
        change(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard})
        with pytest.raises(sb.UsageError, match=shard):
            sb.load_model(folder)

    def test_code_and_paths_that_a_supported_model_does_not_need_are_not_used(self, save, tmp_path, tokenizer):
        folder = save()
        (folder / "custom_generate").mkdir()
        for file in ("code.py", "custom_generate/generate.py"):
            (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        (tmp_path / "other.json").write_text("not a tokenizer")
        change(folder / "config.json", auto_map={"AutoModelForCausalLM": "code.Model"}, attn_implementation="eager")
        change(folder / "tokenizer_config.json", tokenizer_file=str(tmp_path / "other.json"), trust_remote_code=True)
        loaded = load_pretrained(str(folder))
        assert loaded.preprocessor("AutoTokenizer")("bab dak") == tokenizer("bab dak")
        assert loaded.module.name_or_path == str(folder) and not (tmp_path / "ran").exists()

    def test_a_request_that_vetting_misses_finds_the_hub_switched_off(self, tmp_path, monkeypatch):
        monkeypatch.setattr("samebits.models.snapshot.vetted", lambda settings, *_: settings)
        change(tmp_path / "config.json", model_type="detr", backbone="someone/backbone", use_timm_backbone=False)
        before = huggingface_hub.is_offline_mode()
        with pytest.raises(sb.UsageError, match="offline"):
            sb.load_model(tmp_path)
        assert huggingface_hub.is_offline_mode() == before

    def test_a_repository_of_pickles_is_refused(self, save, hub):
        folder = save()
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
        hub(folder, "a" * 40)
        with pytest.raises(sb.UsageError, match=r"no model\.safetensors"):
            sb.load_model("hf:org/base")

    @pytest.mark.parametrize(
        ("settings", "named"),
        [
            ({"peft_type": "LORA", "megatron_config": {"a": 1}, "megatron_core": "code"}, "megatron_config"),
            ({"peft_type": "XLORA", "adapters": {"0": "someone/adapter"}}, "XLORA"),
            ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2}, "virtual tokens"),
        ],
    )
    def test_an_adapter_is_vetted_too(self, save, tmp_path, settings, named):
        change(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(save()), **settings)
        with pytest.raises(sb.UsageError, match=named):
            sb.load_model(tmp_path / "adapter")


class TestQuantisedCheckpoints:
    @pytest.mark.parametrize("way", [*TORCHAO, *COMPRESSED, "fp8 blocks"])
    def test_it_is_served_as_transformers_loads_it(self, save, way, capsys):
        folder = save_quantised(save(), way)
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
        capsys.readouterr()
        assert torch.equal(load_served(str(folder))(TOKENS).logits, expected)
        assert "ompressing" not in capsys.readouterr().err

    def test_it_is_served_from_the_hub_and_from_shards(self, save, hub):
        hub(folder := save_quantised(save(), "int8", max_shard_size="50KB"), "a" * 40)
        assert torch.equal(load_served("hf:org/base")(TOKENS).logits, load_served(str(folder))(TOKENS).logits)

    def test_fp8_takes_no_kernel_from_the_hub_where_there_is_a_gpu(self, save):
        settings = json.loads((save_quantised(save(), "fp8 blocks") / "config.json").read_text())
        assert not settings["quantization_config"]["dequantize"]
        assert vetted(settings, "config.json", transformers)["quantization_config"]["dequantize"]

    @pytest.mark.parametrize("way", ["int8", "int4 W4A16", "fp8 blocks"])
    def test_as_the_model_it_is_sent_to_the_backends(self, save, way):
        folder = save_quantised(save(), way)
        with pytest.raises(sb.UsageError, match=f"give the float model as MODEL.*python:call={folder}"):
            sb.load_model(folder)

    @pytest.mark.parametrize(
        ("way", "before", "after", "named"),
        [
            ("int8", '"torchao"', '"bitsandbytes"', "bitsandbytes"),
            ("int8", '"quant_method": "torchao"', '"load_in_8bit": true', "method None"),
            ("int8", '"PerRow"', '"autoquant"', "autoquant"),
            ("int8", '"Int8WeightOnlyConfig"', '"Int4WeightOnlyConfig"', "Int4WeightOnlyConfig"),
            ("int4", '"int4"', '"load"', "dtype 'load'"),
            ("int4", '"ASYMMETRIC"', '"__class__"', "__class__"),
            ("int8 W8A8", '"int-quantized"', '"CODE:Format"', "code.py:Format"),
            ("int8 W8A8", '"channel"', '"channel", "observer": "CODE:Observer"', "code.py:Observer"),
            ("int8 W8A8", '"transform_config": {}', '"transform_config": {"a": 1}', "transform_config"),
            ("fp8 blocks", '"float"', '"ue8m0"', "scale_fmt"),
            ("int8 W8A8", '"compressed"', '"initialized"', "initialized"),
        ],
    )
    def test_anything_else_is_refused_by_name(self, save, tmp_path, monkeypatch, way, before, after, named):
        source = save()
        settings = save_quantised(source, way) / "config.json"
        monkeypatch.chdir(tmp_path)
        (tmp_path / "code.py").write_text("open('ran', 'w')")
        assert before in settings.read_text()
        settings.write_text(settings.read_text().replace(before, after.replace("CODE", "code.py")))
        result = sb.compare(source, ["bab dak"], on=["eager", f"python:call={settings.parent}"])
        assert result.verdict == "inconclusive" and named in result.pairs[0].second.doubt
        assert not (tmp_path / "ran").exists()

    def test_the_classes_in_the_weights_header_are_vetted_too(self, save):
        file = save_quantised(save(), "int8") / "model.safetensors"
        with safe_open(file, "pt") as stored:
            header = {key: text.replace("Int8Tensor", "NVFP4Tensor") for key, text in stored.metadata().items()}
        save_file(load_file(file), file, header)
        with pytest.raises(sb.UsageError, match="NVFP4Tensor"):
            load_served(str(file.parent))

    @pytest.mark.parametrize("way", ["int8", "int4 W4A16"])
    def test_a_missing_scale_is_not_left_at_random(self, save, way):
        file = save_quantised(save(), way) / "model.safetensors"
        with safe_open(file, "pt") as stored:
            header = stored.metadata()
        kept = {key: values for key, values in load_file(file).items() if not ("1.mlp.up" in key and "scale" in key)}
        save_file(kept, file, header)
        with pytest.raises(sb.UsageError):
            load_served(str(file.parent))


class TestWeights:
    @pytest.mark.parametrize(
        ("settings", "named"),
        [
            ({"num_hidden_layers": 3}, r"no weights that fit model\.layers\.2"),
            ({"num_hidden_layers": 1}, r"holds model\.layers\.1"),
            ({"intermediate_size": 48}, r"down_proj.weight \(stored as \(32, 64\), needed as \(32, 48\)"),
            ({"architectures": ["LlamaForSequenceClassification"]}, r"score\.weight"),
        ],
    )
    def test_a_checkpoint_must_fit_its_configuration(self, save, settings, named):
        change((folder := save()) / "config.json", **settings)
        with pytest.raises(sb.UsageError, match=named):
            sb.load_model(folder)

    @pytest.mark.parametrize("key", ["lm_head.bias", "v_head.weight", "model.layers.0.self_attn.q_norm.weight"])
    def test_a_tensor_without_a_place_is_refused(self, save, key):
        change_weights((folder := save()) / "model.safetensors", lambda stored: stored | {key: torch.ones(32)})
        with pytest.raises(sb.UsageError, match=key):
            sb.load_model(folder)

    @pytest.mark.parametrize("family", ["bert", "roberta", "albert", "distilbert"])
    def test_an_encoder_comes_out_of_a_masked_language_model_without_a_random_pooler(self, save, family):
        folder = save(family, transformers.AutoModelForMaskedLM)
        output = sb.load_model(folder).module(TOKENS)
        expected = transformers.AutoModelForMaskedLM.from_pretrained(folder).base_model(TOKENS)
        assert list(output) == ["last_hidden_state"] and torch.equal(output[0], expected[0])

    def test_gemma_3_with_a_vision_tower_writes_text(self, tokenizer, tmp_path):
        text = SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8}
        vision = SIZES | {"image_size": 16, "patch_size": 8}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        for part in (transformers.Gemma3ForConditionalGeneration(config), tokenizer):
            part.save_pretrained(tmp_path)
        result = sb.compare(str(tmp_path), ["bab dak", "gig lol mum"], ["eager", "eager:batch=1"], new_tokens=2)
        assert result.verdict in ("identical", "rounding")

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_a_cast_keeps_in_float32_what_transformers_keeps(self, tmp_path, monkeypatch, dtype):
        kind = transformers.T5ForConditionalGeneration
        monkeypatch.setattr(kind, "_keep_in_fp32_modules_strict", ["final_layer_norm"])
        model = kind(transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
        model.save_pretrained(tmp_path)
        expected = kind.from_pretrained(tmp_path, dtype=dtype).state_dict()
        assert {tensor.dtype for tensor in expected.values()} == {dtype, torch.float32}
        torch.testing.assert_close(
            private_copy(torch.nn.Sequential(model), dtype)[0].state_dict(), expected, rtol=0, atol=0
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
class TestAdapters:
    @pytest.fixture
    def base(self, save):
        return transformers.AutoModelForCausalLM.from_pretrained(save())

    @staticmethod
    def assert_loads_as(adapted, folder):
        for spec in (str(folder), f"{folder}@merged"):
            module = sb.load_model(spec).module
            torch.testing.assert_close(module(TOKENS).logits, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)
            assert all(parameter.isfinite().all() for parameter in module.parameters())

    @pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
    def test_added_tokens(self, base, tmp_path, saved):
        base.resize_token_embeddings(base.config.vocab_size + 3)
        adapted = train_adapter(base, tmp_path / "adapter", task_type="CAUSAL_LM", modules_to_save=saved)
        self.assert_loads_as(adapted, tmp_path / "adapter")

    @pytest.mark.parametrize("tied", [False, True])
    def test_added_tokens_that_were_trained_one_by_one(self, save, tmp_path, tied):
        change((folder := save()) / "config.json", tie_word_embeddings=tied)
        if tied:
            change_weights(folder / "model.safetensors", without_output_layer)
        base = transformers.AutoModelForCausalLM.from_pretrained(folder)
        base.resize_token_embeddings((added := base.config.vocab_size) + 1)
        adapted = train_adapter(base, tmp_path / "adapter", task_type="CAUSAL_LM", trainable_token_indices=[added])
        self.assert_loads_as(adapted, tmp_path / "adapter")

    def test_an_image_classifier_on_a_base_without_a_head(self, tmp_path):
        transformers.ViTModel(transformers.ViTConfig(image_size=16, **SIZES)).save_pretrained(tmp_path / "base")
        model = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=7)
        adapted = train_adapter(model, tmp_path / "adapter", modules_to_save=["classifier"])
        pixels = torch.randn(2, 3, 16, 16)
        assert torch.equal(load_pretrained(str(tmp_path / "adapter")).module(pixels).logits, adapted(pixels).logits)

    def test_added_tokens_without_their_output_rows_are_refused(self, base, tmp_path):
        base.resize_token_embeddings(base.config.vocab_size + 3)
        train_adapter(base, folder := tmp_path / "adapter")
        change_weights(folder / "adapter_model.safetensors", without_output_layer)
        with pytest.raises(sb.UsageError, match=r"lm_head\.weight"):
            sb.load_model(folder)

    @pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForSequenceClassification"])
    def test_its_own_number_of_labels(self, save, tmp_path, auto):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            save(auto=getattr(transformers, auto)), num_labels=5, ignore_mismatched_sizes=True
        )
        self.assert_loads_as(train_adapter(model, tmp_path / "adapter", task_type="SEQ_CLS"), tmp_path / "adapter")
        assert len(sb.load_model(tmp_path / "adapter").classes) == 5

    @pytest.mark.parametrize(
        ("edit", "named"),
        [
            (lambda stored: {key.replace("layers.1", "blocks.1"): stored[key] for key in stored}, r"blocks\.1"),
            (lambda stored: stored | {"base_model.model.stray.lora_A.weight": torch.ones(2, 2)}, "stray"),
            (lambda stored: {key: stored[key] for key in stored if "lora_B" not in key}, "lora_B"),
        ],
    )
    def test_keys_must_match(self, base, tmp_path, edit, named):
        train_adapter(base, tmp_path / "adapter")
        change_weights(tmp_path / "adapter/adapter_model.safetensors", edit)
        with pytest.raises(sb.UsageError, match=named):
            sb.load_model(tmp_path / "adapter")

    def test_the_pinned_revision_of_the_base_is_used(self, base, hub, tmp_path):
        adapted = train_adapter(base, folder := tmp_path / "adapter")
        hub(tmp_path / "model", "a" * 40)
        shutil.copytree(tmp_path / "model", newer := tmp_path / "newer")
        change_weights(newer / "model.safetensors", lambda stored: {key: -stored[key] for key in stored})
        hub(newer, "b" * 40)
        change(folder / "adapter_config.json", revision="a" * 40)
        with pytest.raises(sb.UsageError, match="revision"):
            sb.load_model(folder)
        change(folder / "adapter_config.json", base_model_name_or_path="org/base")
        self.assert_loads_as(adapted, folder)


class TestSentenceTransformers:
    @pytest.fixture
    def folder(self, save):
        folder = save("bert", transformers.AutoModel)
        change(folder / "1_Pooling/config.json")
        return folder

    @staticmethod
    def list_steps(folder, *kinds):
        steps = [
            {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
            for index, kind in enumerate(("Transformer", "Pooling", *kinds))
        ]
        (folder / "modules.json").write_text(json.dumps(steps))

    @pytest.mark.parametrize(
        ("settings", "modes"),
        [
            ({"pooling_mode": "cls"}, ("cls",)),
            ({"pooling_mode": ["mean", "max"]}, ("mean", "max")),
            ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ("max", "mean")),
            ({"pooling_mode_mean_tokens": False, "pooling_mode_weightedmean_tokens": True}, ("weightedmean",)),
        ],
    )
    def test_both_spellings_of_pooling_are_read(self, folder, settings, modes):
        change(folder / "1_Pooling/config.json", **settings)
        assert load_pretrained(str(folder)).embedding.pooling == modes

    def test_dense_layers_prompt_and_length_are_read(self, folder):
        self.list_steps(folder, "Dense", "Normalize")
        change(folder / "2_Dense/config.json", in_features=32, out_features=4, bias=False)
        save_file({"linear.weight": (weight := torch.randn(4, 32))}, folder / "2_Dense/model.safetensors")
        change(folder / "sentence_bert_config.json", max_seq_length=9, do_lower_case=True)
        change(folder / "config_sentence_transformers.json", prompts={"q": "query: "}, default_prompt_name="q")
        steps = load_pretrained(str(folder)).embedding
        assert (steps.normalise, steps.max_length, steps.prompt, steps.lower_case) == (True, 9, "query: ", True)
        torch.testing.assert_close(steps.dense[0](torch.eye(32)), weight.T.tanh())

    @pytest.mark.parametrize(
        ("step", "file", "settings", "named"),
        [
            ("Normalize", "1_Pooling", {"pooling_mode": "median"}, "median"),
            ("LSTM", "2_LSTM", {}, "LSTM"),
            ("Dense", "2_Dense", {"activation_function": "code.Activation"}, r"code\.Activation"),
            ("Dense", "2_Dense", {"in_features": 32, "out_features": 4}, r"2_Dense/model\.safetensors"),
        ],
    )
    def test_other_steps_are_refused_by_name(self, folder, step, file, settings, named):
        self.list_steps(folder, step)
        change(folder / file / "config.json", **settings)
        with pytest.raises(sb.UsageError, match=named):
            sb.load_model(folder)
