"""Any text architecture of Transformers, shrunk from its default configuration and randomly initialised."""

import inspect
import re

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "encoder-decoder": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "classifier": (
        transformers.AutoModelForSequenceClassification,
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
PROMPTS = ["w9 w17 w30", "w41 w8 w22 w35 w12 w50 w27 w19 w44", "w33 w14 w48 w21 w10 w39"]
PAD, START, END = 0, 1, 2
VOCABULARY = 64
WORDS = ["<pad>", "<s>", "</s>", *(f"w{token}" for token in range(3, VOCABULARY))]
MOST_WEIGHTS = 5_000_000

_LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|.*coder_layers|depth|num_blocks"
# The most that a setting may be, by the first pattern that matches its name.
_LIMITS = {
    r"(.*_)?vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"mamba_(n|num)_heads": 4,
    r"(.*_)?heads|n_head": 2,
    r"qk_head_dim": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|d_head|headdim)|d_kv|dim_head|kv_channels": 16,
    r".*(_per_tok|_per_token)|moe_k|moe_topk": 2,
    r".*_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|.*_n_groups|num_expert_group|o_groups": 1,
    r".*(state_size|d_state|_rank|lowrank)|(mamba_)?chunk_size": 8,
    r"mamba_d_ssm": 64,
    r"num_kv_shared_layers": 0,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 32,
    r".*(hidden_size|hidden_dim|embedding_size|embed_dim|emb_size|bottleneck_size).*": 32,
    r"d_model|n_embd|dim|emb_dim|embedding_dim|lru_width|word_embed_proj_dim|d_latents|output_dim": 32,
    r"max_.*(position_embeddings|_positions)|n_positions|n_ctx|max_seq_len": 128,
    r"sliding_window(_size)?|attention_window(_size)?|attention_chunk_size": 4,
    r"num_latents|prompt_length|num_hash_buckets": 8,
}
# Some defaults leave these open although the model needs them.
_REQUIRED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "vocab_size",
)
# What a family needs that no rule gives.
_NEEDS = {
    "bamba": {"attn_layer_indices": [1]},
    "canine": {"num_hash_buckets": 128},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "falcon_h1": {"mamba_d_head": 16},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "layoutlmv3": {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 16], "attn_layers": ["local", "local"]},
    "t5": {"decoder_start_token_id": START},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "zamba": {
        "num_hidden_layers": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 64,
    },
    "xmod": {"default_language": "en_XX"},
}
_TOKENS = {"pad_token_id": PAD, "pad_index": PAD, "bos_token_id": START, "eos_token_id": END}


class CannotBuild(Exception):
    """No tiny form of this architecture runs in plain Transformers."""


def build_tokenizer(ends=False):
    """One token for each of the words w3, w4 and so on. With `ends`, every text closes with the end token."""
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if ends:
        words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def build(kind, family, **settings):
    """A tiny model and its tokenizer, which together have run one prompt in plain Transformers."""
    tokenizer, errors = build_tokenizer(ends=kind != "causal"), []
    tokens = tokenizer(PROMPTS[1], return_tensors="pt")["input_ids"]
    # Hybrids tie their kinds of layers to the depth in many ways, so ever more of the depth is kept.
    for depth in (2, 4, 8, None):
        try:
            defaults = transformers.AutoConfig.for_model(family)
            # BERT and its relatives are causal only when told so.
            role = {"is_decoder": True} if kind == "causal" and hasattr(defaults, "is_decoder") else {}
            config = type(defaults)(**_shrunk(defaults, depth) | role | _NEEDS.get(family, {}) | settings)
            model = _initialised(KINDS[kind][0], config)
            with torch.no_grad():
                if kind == "classifier":
                    logits = model(tokens).logits
                else:
                    options = {"output_logits": True, "return_dict_in_generate": True, "num_beams": 1}
                    logits = model.generate(tokens, max_new_tokens=2, do_sample=False, **options).logits[0]
            if not logits.isfinite().all():
                raise CannotBuild("its logits are not finite")
            # Some models change themselves in their first pass.
            return _initialised(KINDS[kind][0], config), tokenizer
        except Exception as error:
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")
    raise CannotBuild(errors[0])


def _initialised(auto, config):
    with torch.device("meta"):
        outline = auto.from_config(config)
    if (size := sum(map(torch.numel, [*outline.parameters(), *outline.buffers()]))) > MOST_WEIGHTS:
        raise CannotBuild(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    # Biases of zero and small weights would hide padding that leaks.
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    if model.can_generate() and config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = START
    return model


def _shrunk(config, depth):
    """The keywords that make this configuration small."""
    accepted = inspect.signature(type(config)).parameters
    values = {name: value for name, value in vars(config).items() if name in accepted}
    changes = {}
    for name, value in values.items():
        limit = next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = type(value)(**_shrunk(value, depth))
        elif name in _TOKENS:
            changes[name] = _TOKENS[name]
        elif name in ("is_decoder", "add_cross_attention"):
            changes[name] = value
        elif name == "decoder_start_token_id":
            changes[name] = START
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            changes[name] = min(value, VOCABULARY - 1)
        elif value is None and name in _REQUIRED:
            changes[name] = limit
        elif type(value) is int and limit is not None:
            changes[name] = min(value, limit)
    return changes | (_shallow(values, depth) if depth else {})


def _shallow(values, depth):
    """Fewer layers, with one of each kind where the configuration lists them."""
    changes = {}
    for name, count in values.items():
        if type(count) is not int or not re.fullmatch(_LAYERS, name) or count <= depth:
            continue
        lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == count}
        kinds = [[value[layer] for value in lists.values() if isinstance(value[0], str)] for layer in range(count)]
        firsts = {kinds.index(kind) for kind in kinds} if depth == 2 else set()
        kept = sorted(firsts if len(firsts) >= depth else range(depth))
        changes |= {name: len(kept)} | {key: [value[layer] for layer in kept] for key, value in lists.items()}
    return changes
