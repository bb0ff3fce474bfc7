"""Tiny models on disk, with a tokenizer, as `from_pretrained` reads them."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from zoo import tiny


def save_tiny(family, folder, texts):
    """Save a tiny language model whose tokenizer knows the words of `texts`. Returns the folder's name."""
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    words = [*special.values(), *sorted({word for text in texts for word in text.split()})]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    tiny(family, vocab_size=len(words)).save_pretrained(folder)
    return str(folder)
