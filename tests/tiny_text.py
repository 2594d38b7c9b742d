"""Tiny, randomly initialised text models with a real tokenizer, so that no test downloads one."""

import itertools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = ["".join(each) for each in itertools.product("bdgklmnprst", "aeiou", "bdgklmnprst")]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant"
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def build_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([" ".join(["a", *WORDS, "ok user assistant"])], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE)


def build_model(tokenizer, family, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4} if family == "gpt2" else {**SIZES, "num_key_value_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 64}
    return auto.from_config(transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes, **tokens)).eval()


def save_whisper(folder):
    torch.manual_seed(0)
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": each for half in ("encoder", "decoder") for name, each in layers.items()}
    tokens = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=50, init_std=0.3, **sizes, **tokens)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder
