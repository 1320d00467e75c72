"""A tiny RoBERTa tokenizer and some text, so that no test downloads anything."""

import random

WORDS = ["the", "best", "checkpoint", "of", "every", "run", "is", "kept", "safe", "and", "sound"]


def write_corpus(folder):
    """Returns the tokenizer's folder."""
    from transformers import RobertaTokenizer

    generator = random.Random(0)
    for name, lines in (("train", 400), ("valid", 45)):
        text = "\n".join(" ".join(WORDS[generator.randrange(5) :]) for _ in range(lines))
        (folder / f"{name}.txt").write_text(text)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    blank = RobertaTokenizer(vocab={token: index for index, token in enumerate(special)}, merges=[])
    blank.train_new_from_iterator([(folder / "train.txt").read_text()], 320).save_pretrained(folder / "tokenizer")
    return folder / "tokenizer"
