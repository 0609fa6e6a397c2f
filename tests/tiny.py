"""Tiny random models and a byte-level tokenizer, built with no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Keeps only the first character of the assistant's earlier turns.
FORGETFUL = CHATML.replace(
    "message.content }}",
    "message.content[:1] if message.role == 'assistant' and not loop.last else message.content }}",
)
BOS, EOS, TURN_START, TURN_END = 256, 257, 258, 259
VOCABULARY = 260

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
ARCHITECTURES = {
    "llama": _SIZES,
    "qwen2": _SIZES,
    "qwen3": _SIZES,
    "phi3": _SIZES | {"sliding_window": 7},
    "gpt_neox": {
        name: size for name, size in _SIZES.items() if name not in ("head_dim", "num_key_value_heads")
    },
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": _SIZES | {"sliding_window": 6},
    "gemma2": _SIZES
    | {
        "sliding_window": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "gemma3_text": _SIZES | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "phi": _SIZES,  # A bias in the head.
    "granite": _SIZES | {"logits_scaling": 4.0},
    "cohere": _SIZES | {"logit_scale": 0.3},
    # The padded route: convolutions, recurrence, no attention interface, and attention sinks.
    "lfm2": _SIZES | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _SIZES
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "linear_num_key_heads": 2,
    }
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt_oss": _SIZES
    | {"num_local_experts": 2, "num_experts_per_tok": 1, "layer_types": ["full_attention"] * 2},
}
PADDED = ("lfm2", "qwen3_next", "bloom", "gpt_oss")
PACKED = tuple(name for name in ARCHITECTURES if name not in PADDED)


def tiny_model(architecture="llama", seed=0, **overrides):
    """With weights large enough that attention and positions matter to the result."""
    settings = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": TURN_END, "pad_token_id": None}
    settings |= {"initializer_range": 0.15} | ARCHITECTURES.get(architecture, _SIZES) | overrides
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **settings), attn_implementation="eager"
    )
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def tiny_tokenizer(template=CHATML, adds_bos=False, controls=(), **tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>", *controls])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"} | tokens
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens)


def with_large_biases():
    """Scores in the thousands that differ by little, from biases where RoPE turns slowest."""
    model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    attention = model.model.layers[0].self_attn
    for projection, bias in ((attention.q_proj, 64.0), (attention.k_proj, 128.0)):
        projection.bias.data[3::8] = bias
        projection.weight.data[3::8] = 0
    return model


def with_sharp_head():
    """An adapter cannot sharpen a frozen head, and the usual one is too flat to be sure of anything."""
    model = tiny_model()
    model.lm_head.weight.data *= 3
    return model


def with_vision_tower():
    text = _SIZES | {"vocab_size": VOCABULARY + 4, "eos_token_id": TURN_END, "initializer_range": 0.15}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)
