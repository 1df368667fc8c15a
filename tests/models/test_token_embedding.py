import numpy as np
import pytest
import transformers

import jaxfourier
from jaxfourier import InputError
from jaxfourier.models.hf.token_embedding import number_rows
from tests.support import NUMBER_IDS, tiny_tokenizer

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPES = {
    "roberta": {"intermediate_size": 8},
    "distilbert": {"hidden_dim": 8},
    "t5": {"d_ff": 8},
    "opt": {"ffn_dim": 8},
    "mistral": {"intermediate_size": 8, "num_key_value_heads": 1},
}


def save(folder, family, vocabulary):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=vocabulary, **SMALL | SHAPES[family]
    )
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder, max_shard_size="1KB")
    return model.get_input_embeddings().weight.detach().numpy()


@pytest.mark.parametrize("family", SHAPES)
def test_reads_any_architecture_from_the_one_shard(tmp_path, family):
    tokenizer = tiny_tokenizer()
    embedding = save(tmp_path, family, tokenizer.get_vocab_size())
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    smallest = min(tmp_path.glob("*.safetensors"), key=lambda shard: shard.stat().st_size)
    smallest.unlink()
    bare, spaced = number_rows(str(tmp_path), None)
    np.testing.assert_array_equal(bare, embedding[NUMBER_IDS])
    np.testing.assert_array_equal(spaced[7], embedding[tokenizer.token_to_id("Ġ7")])


def test_reads_a_word_list_and_refuses_one_that_is_too_long(tmp_path):
    save(tmp_path, "distilbert", 30)
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", *map(str, range(25))]))
    assert jaxfourier.embeddings(tmp_path)["models"][0]["count"] == 25
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", *map(str, range(40))]))
    with pytest.raises(InputError, match="do not belong together"):
        jaxfourier.embeddings(tmp_path)
