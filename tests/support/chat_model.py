"""A small saved model with a tokenizer and a chat template."""

import tokenizers
import torch
import transformers

from tiny_models import VOCAB, tiny

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[m.role] }} {{ m.content }} "
    "{% endfor %}w5"
)


def save_chat_model(folder, seed=0):
    """Its words are w0 to w100, and it never ends an answer."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    model = tiny("llama", seed=seed, max_position_embeddings=60000)
    model.generation_config.eos_token_id = VOCAB
    model.save_pretrained(folder)
    return model


def words_after(model, ids, count, **options):
    new = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=count, **options)
    return new[0, len(ids) :].tolist()


def text_of(ids):
    return " ".join(f"w{n}" for n in ids)
