"""Tiny random transformers models, with weights large enough that logits are far from uniform."""

import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_model(family="qwen3", seed=0, **config):
    settings = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,  # the smallest that vLLM serves on a CPU
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
    }
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings | config))


def save_tiny_chat_model(folder, **config):
    """A tiny model with SmolLM2's tokenizer and chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny_model(vocab_size=len(tokenizer), **special, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
