"""Tokenizers and configs as transformers saves them."""

import json
import shutil

import pytest
import tokenizers
import transformers

import jaxfourier
from jaxfourier import InputError
from jaxfourier.inference import batching, generation
from jaxfourier.inference.decoders import CachedDecoder
from jaxfourier.inference.subject import model_of
from jaxfourier.models.hf.resolving import chat_prompts
from jaxfourier.runs import exporting
from jaxfourier.tasks.quiz import Question, as_chat, encode_shots
from jaxfourier.tasks.tokenizer import Tokenizer
from tests.support import save_tiny

END = "<|endoftext|>"
SHOTS = [Question(1, 2, "1+2: ", 3), Question(4, 8, "4+8: ", 12)]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def like_gpt2(**options):
    """Bare numbers reach 29, and spaced ones 19."""
    merges = [(str(n // 10), str(n % 10)) for n in range(10, 30)]
    merges += [("Ġ", str(n)) for n in range(20)]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *map("".join, merges), END]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=merges, **options)


def like_llama(**options):
    pieces = ["<unk>", "<s>", "</s>", "▁", *"0123456789+:a", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True, **options)


def saved(folder, tokenizer, family="gpt2", **config):
    model = save_tiny(folder, family, tokenizer.backend_tokenizer, **config)
    tokenizer.save_pretrained(folder)
    return model


def script(monkeypatch, tokens):
    """The model writes these."""
    left = iter(tokens)
    monkeypatch.setattr(CachedDecoder, "next_tokens", lambda *_: [next(left)] * 2)


def test_a_prefix_space_is_before_the_prompt_alone(tmp_path):
    saved(tmp_path, theirs := like_gpt2(add_prefix_space=True))
    ours = jaxfourier.load(tmp_path).tokenizer
    assert ours.number_ids.tolist() == theirs.convert_tokens_to_ids(list(map(str, range(30))))
    assert len(ours.spaced_number_ids) == 20
    assert ours.encode(["12+3"], 9).tolist() == [theirs.encode("12+3")]
    assert ours.decode(encode_shots(ours, SHOTS, 99)) == " 1+2: 3\n4+8: 12\n"

    # An arm that was begun before format 5 keeps the tokens that it was trained on.
    kept = Tokenizer.from_json("", ours.to_json().encode())
    assert kept.number_ids.tolist() == ours.spaced_number_ids.tolist()
    assert kept.alters_prompts and not ours.alters_prompts


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_gets_no_spaces_between_pieces_and_no_end_token(tmp_path, legacy):
    saved(tmp_path, theirs := like_llama(add_eos_token=True, legacy=legacy), "llama")
    ours = jaxfourier.load(tmp_path).tokenizer
    preamble = encode_shots(ours, SHOTS, 64)
    [question] = ours.encode(["5+6: "], 64, len(preamble)).tolist()
    assert [*preamble, *question, 2] == theirs.encode("1+2: 3\n4+8: 12\n5+6: ")
    assert preamble[0] == 1


def test_the_older_files_have_their_end_token(tmp_path, monkeypatch):
    save_tiny(tmp_path, "gpt2", (theirs := like_gpt2()).backend_tokenizer)
    (tmp_path / "tokenizer.json").unlink()
    theirs.backend_tokenizer.model.save(str(tmp_path))
    script(monkeypatch, theirs.encode(f"12{END}12"))
    assert jaxfourier.load(tmp_path).generate(["4+8="]) == ["12"]


def test_a_reply_ends_at_any_token_that_the_model_names(tmp_path, monkeypatch, caplog):
    saved(tmp_path, theirs := like_gpt2())
    settings = {"eos_token_id": theirs.encode(";!"), "repetition_penalty": 1.1, "num_beams": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    script(monkeypatch, theirs.encode("12!3"))
    assert jaxfourier.load(tmp_path).generate(["4+8="]) == ["12"]
    assert "without the repetition_penalty that" in caplog.text


def test_a_pad_token_without_a_row_is_harmless(tmp_path):
    saved(tmp_path, theirs := like_gpt2())
    before = jaxfourier.load(tmp_path).tokenizer
    theirs.add_special_tokens({"pad_token": "[PAD]"})
    theirs("1", padding="max_length", max_length=9)  # The file then pads too.
    theirs.save_pretrained(tmp_path)
    after = jaxfourier.load(tmp_path).tokenizer
    assert after.size == before.size and "pad_token" not in after.source.tokenizer
    assert after.encode_piece("1[PAD]") == before.encode_piece("1[PAD]")


def test_a_models_own_code_is_never_run(tiny_gpt2, tmp_path):
    folder = shutil.copytree(tiny_gpt2, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    assert jaxfourier.embeddings(folder)["models"][0]["count"] == 81
    (folder / "tokenizer.json").rename(folder / "vocab.json")
    with pytest.raises(InputError, match="own code"):
        jaxfourier.embeddings(folder)
    assert not (tmp_path / "ran").exists()


def test_an_export_keeps_the_sources_ids_and_dropout(tmp_path):
    own = {"bos_token_id": 5, "eos_token_id": 6, "pad_token_id": 7, "attn_pdrop": 0.25}
    saved(tmp_path / "in", like_gpt2(chat_template=TEMPLATE), **own)
    jaxfourier.export(tmp_path / "in", tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out").to_dict()
    assert config.items() >= (own | {"resid_pdrop": 0, "embd_pdrop": 0}).items()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_a_chat_is_what_the_template_writes_and_may_have_several_lines(tmp_path, monkeypatch):
    theirs = like_gpt2(chat_template=TEMPLATE, add_bos_token=True)
    saved(tmp_path, theirs, n_positions=64)
    model = model_of(jaxfourier.load(tmp_path))
    preamble, prompts = generation._encode_chats(model, SHOTS[:1], SHOTS[1:])
    assert theirs.decode([*preamble, *prompts[0]]) == f"{END}u:1+2: |a:3|u:4+8: |a:"

    asked = {"task": {"templates": ["{a}+{b}"], "max_operand": 9}, "limit": 1, "max_tokens": 9}
    script(monkeypatch, theirs.encode(f"So:\n12{END}")[1:])
    jaxfourier.ask(tmp_path, out := tmp_path / "answers.jsonl", chat=True, **asked)
    assert json.loads(out.read_text())["answer"] == "So:\n12"
    with pytest.raises(InputError, match="chat True, not False"):
        jaxfourier.ask(tmp_path, out, **asked)


def test_a_template_gets_every_token_that_transformers_gives_it(tmp_path):
    names = "sep_token", "cls_token", "mask_token", "image_token", "turn_mark", "pad_token"
    template = "".join(f"{{{{ {name} }}}}|" for name in names) + TEMPLATE
    tokens = {"sep_token": "<sep>", "cls_token": "<cls>", "mask_token": "<mask>"}
    extra = {"image_token": "<image>", "turn_mark": "<turn>"}
    templates = {"tool_use": "unused", "default": template}
    theirs = like_gpt2(chat_template=templates, extra_special_tokens=extra, **tokens)
    saved(tmp_path, theirs)
    # transformers reads a name that does not end in _token only from this key.
    config = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"extra_special_tokens": extra}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat = as_chat(SHOTS[:1], SHOTS[1])
    options = {"tokenize": False, "add_generation_prompt": True}
    expected = theirs.apply_chat_template(chat, **options)
    assert expected.startswith("<sep>|<cls>|<mask>|<image>|<turn>||")
    ours = jaxfourier.load(tmp_path).tokenizer
    assert chat_prompts(ours, [chat]) == [expected]

    (exported := tmp_path / "exported").mkdir()  # The tokenizer of a run that is exported.
    for name, content in exporting._tokenizer_files(ours, ours.source, 64).items():
        (exported / name).write_bytes(content)
    again = transformers.AutoTokenizer.from_pretrained(exported)
    assert again.apply_chat_template(chat, **options) == expected

    theirs.add_special_tokens({"pad_token": "[PAD]"})
    theirs.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"pad_token '\[PAD\]', which the model has no embedding"):
        jaxfourier.ask(tmp_path, tmp_path / "answers.jsonl", chat=True)


def test_named_templates_need_a_default(tmp_path):
    saved(tmp_path, like_gpt2(chat_template={"rag": TEMPLATE, "tool_use": TEMPLATE}))
    with pytest.raises(InputError, match='none is named "default"'):
        jaxfourier.ask(tmp_path, tmp_path / "answers.jsonl", chat=True)


THINKING_TEMPLATE = TEMPLATE + (
    "{% if reasoning_effort | default('medium') == 'high' %}!{% endif %}"
    "{% if enable_thinking %}<think>\n{% endif %}"
)


@pytest.fixture
def ask_thinker(tmp_path, monkeypatch):
    """Asks a model whose reasoning tags are special tokens, and which writes the given reply."""
    tags = ["<think>", "</think>"]
    theirs = like_gpt2(chat_template=THINKING_TEMPLATE, extra_special_tokens=tags)
    saved(tmp_path / "model", theirs, n_positions=64)
    subject = jaxfourier.load(tmp_path / "model")

    def ask(reply, out="answers.jsonl", limit=1, **options):
        tokens, left = theirs.encode(reply), {}

        def next_tokens(decoder, *_):
            return [next(left.setdefault(decoder, iter(tokens)))] * len(decoder.free_context)

        monkeypatch.setattr(CachedDecoder, "next_tokens", next_tokens)
        options |= {"task": {"templates": ["{a}+{b}"], "max_operand": 19}, "limit": limit}
        return jaxfourier.ask(subject, tmp_path / out, chat=True, max_tokens=len(tokens), **options)

    return ask


@pytest.mark.parametrize(("start", "enable_thinking"), [("<think>", None), ("", True)])
def test_special_reasoning_tags_keep_thoughts_from_passing_for_answers(
    ask_thinker, start, enable_thinking
):
    thoughts = f"{start}The answer is 133. "
    [unread] = ask_thinker(thoughts, enable_thinking=enable_thinking)["unparsed_answers"]
    assert unread["answer"] == "<think>The answer is 133."
    found = ask_thinker(f"{thoughts}</think>99{END}", "b.jsonl", enable_thinking=enable_thinking)
    assert (found["wrong"], found["unparsed"]) == (1, 0)


def test_a_local_model_that_only_thinks_is_stopped(ask_thinker, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_BATCH_TOKENS", 60)
    with pytest.raises(InputError, match="tokens on reasoning"):
        ask_thinker("<think>Hm", limit=20)
    assert 5 <= len((tmp_path / "answers.jsonl").read_text().splitlines()) < 20


def test_a_reasoning_setting_reaches_the_template_or_is_refused(ask_thinker, tmp_path, monkeypatch):
    prompts, prefilled = [], generation._prefilled

    def spy(model, tokens, rest, room):
        prompts.append(model.tokenizer.decode([*tokens, *rest[0].tolist()], with_special=True))
        return prefilled(model, tokens, rest, room)

    monkeypatch.setattr(generation, "_prefilled", spy)
    ask_thinker("1", "high.jsonl", reasoning_effort="high", enable_thinking=True)
    ask_thinker("1", "medium.jsonl", reasoning_effort="medium", enable_thinking=False)
    assert [prompt.rpartition("|")[2] for prompt in prompts] == ["a:!<think>\n", "a:"]
    with pytest.raises(InputError, match="'hihg' has no effect"):
        ask_thinker("1", reasoning_effort="hihg")

    saved(plain := tmp_path / "plain", like_gpt2(chat_template=TEMPLATE))
    for chat, message in [(True, "no effect on the chat template"), (False, "Add --chat")]:
        with pytest.raises(InputError, match=message):
            jaxfourier.ask(plain, tmp_path / "answers.jsonl", chat=chat, enable_thinking=False)
    assert not (tmp_path / "answers.jsonl").exists()


def test_a_chat_needs_a_template(tiny_gpt2, tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        jaxfourier.ask(tiny_gpt2, tmp_path / "answers.jsonl", chat=True)
