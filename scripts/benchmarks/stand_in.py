"""A model folder with GPT-2's sizes and no weights, for cases that download nothing."""

import json
from pathlib import Path

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

_WORDS = "Total Add Cal cul ate What Put Ġof Ġand Ġtogether Ġ+ Ġis Ġthe Ġsum ĠAnswer"
# As many as GPT-2 has, bare and after a space.
_BARE_NUMBERS, _SPACED_NUMBERS = 521, 362


def write_stand_in(folder: Path, **config: int) -> str:
    """Its tokenizer cuts the addition prompts where GPT-2's does."""
    tokens = {*map(str, range(_BARE_NUMBERS)), *(f"Ġ{at}" for at in range(_SPACED_NUMBERS))}
    tokens |= {*_WORDS.split(), *ByteLevel.alphabet()}
    ids = {token: number for number, token in enumerate(sorted(tokens))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = Sequence(
        [ByteLevel(add_prefix_space=False), Split("cul", "isolated")]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **config}))
    return str(folder)
