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
