"""Language models small enough to train in a test, saved as a user's folder would be."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from sealfed.learning.pretrained import lora_state

CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COLOURS = {"north": "red", "south": "blue", "west": "green"}


def save(folder, kind="llama", chat=CHAT, **more):
    """Every byte is a token, so a test can count them."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A $B:1", special_tokens=[("<s>", 1)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=chat, model_input_names=inputs, **special
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 256, "initializer_range": 0.2}
    ids = {"vocab_size": len(names), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"num_key_value_heads": 1} if kind in ("llama", "mistral", "gemma2") else {}
    torch.manual_seed(0)
    auto = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes | ids | more)).save_pretrained(
        folder
    )
    return str(folder)


def colour_sites(rows=6):
    """Each site has its own answer. Later sites have more rows."""
    return {
        site: [
            [{"prompt": f"{site} {n}:", "response": colour} for n in range(count)]
            for count in (rows + 2 * index, 3)
        ]
        for index, (site, colour) in enumerate(COLOURS.items())
    }


def settings(model, method="lora", protection="ckks", rounds=2, **sections):
    """`model_` adds to the [model] table."""
    sections["model"] = sections.pop("model_", {})
    base = {
        "model": {"name": model},
        "method": {"name": method, "ranks": [2, 4, 6], "hidden_columns": 3},
        "train": {"steps": 2, "lr": 0.01},
        "eval": {"answers": 0},
        "protection": {"name": protection},
    }
    merged = {name: base.get(name, {}) | sections.get(name, {}) for name in base | sections}
    return merged | {"rounds": rounds}


def dense(state):
    return {name: f.b.astype(np.float64) @ f.a for name, f in lora_state.matrices(state).items()}


def logits(model, text="north 1:\nred"):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([list(text.encode())])).logits
