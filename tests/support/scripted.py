"""One-layer models that say a scripted text, with a tokenizer of one token per byte."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.checkpoints import config

ROLE_TOKENS = ["<|im_start|>", "<|im_end|>"]


def byte_tokenizer(special=(), words=(), template=None):
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(list(words))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@torch.no_grad()
def save_scripted(folder, script, **options):
    """`script` maps the last token to the next. Its first key, None, stands for any other token."""
    tokenizer = byte_tokenizer(**options)

    def token(text):
        (only,) = tokenizer.encode(text, add_special_tokens=False)
        return only

    model = AutoModelForCausalLM.from_config(config("llama", num_hidden_layers=1))
    for parameter in model.parameters():
        parameter.fill_(1 if parameter.ndim == 1 else 0)
    embedding = model.get_input_embeddings().weight
    embedding[:, 0] = 1
    for column, (last, following) in enumerate(script.items()):
        if last is not None:
            embedding[token(last)] = torch.eye(embedding.shape[1])[column]
        model.lm_head.weight[token(following), column] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
