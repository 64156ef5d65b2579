import hypothesis.strategies as st
import pytest
import sentencepiece
from hypothesis import given
from support.checkpoints import VOCABULARY
from support.tokenizers import BOS, CORPUS, SECOND_EOS, save_byte_level, save_sentencepiece

from logprobe.errors import ModelError, RequestError
from logprobe.text.template import render
from logprobe.text.tokenizer import Tokenizer
from logprobe.text.transcript import OutputText, Stops, decode_prompt
from logprobe.text.vocabulary import Vocabulary

FRAGMENTS = ["The", " switch", " is", " ", "a", "b", "ab", "🦉", "龜", "ż", "\n", "river"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12).map("".join)


@pytest.fixture(scope="module", params=[save_byte_level, save_sentencepiece])
def tools(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    tokenizer = Tokenizer(folder)
    return tokenizer, Vocabulary(tokenizer.backend, VOCABULARY)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model_gives_the_ids_of_its_own_library(tmp_path, prefix):
    save_sentencepiece(tmp_path, add_dummy_prefix=prefix)
    ours, theirs = (
        Tokenizer(tmp_path),
        sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")),
    )
    for text in [*CORPUS, "  two  spaces ", "\ttab\nline", "thethe theirs"]:
        assert ours.encode(text, True) == [BOS, *theirs.encode(text)]
        assert ours.decode(theirs.encode(text)) == text
    assert ours.encode("<|end|>", False) == [SECOND_EOS]
    assert ours.backend.get_vocab_size() == theirs.vocab_size()


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)


def test_no_two_tokens_share_a_key(tools):
    assert len(set(tools[1].keys)) == VOCABULARY


@given(text=TEXTS)
def test_offsets_point_at_their_tokens(tools, text):
    tokenizer, vocabulary = tools
    ids = tokenizer.encode(text, False)
    decoded, offsets = decode_prompt(vocabulary, ids)
    assert decoded == text
    for found in (offsets, tokenizer.offsets(text, False)):
        for token, offset in list(zip(ids, found, strict=True))[1:]:
            if offset:
                assert vocabulary.pieces[token][:1] in text[offset].encode()
            assert text.startswith(vocabulary.texts[token] or "", offset) or not offset


@given(ids=st.lists(st.integers(4, VOCABULARY - 1), max_size=20), cuts=st.sets(st.integers(0, 20)))
def test_any_tokens_decode_as_their_bytes_do(tools, ids, cuts):
    vocabulary = tools[1]
    output, taken = OutputText(vocabulary, [], Stops({}, {}), frozenset(), False, False), []
    for place, token in enumerate(ids):
        output.add(token, True)
        if place in cuts:
            taken.append(output.take(False))
    taken.append(output.take(True))
    text = "".join(piece for piece, _ in taken)
    assert text == b"".join(vocabulary.pieces[token] for token in ids).decode(errors="replace")
    for token, offset in zip(
        ids, (offset for _, offsets in taken for offset in offsets), strict=True
    ):
        assert text.startswith(vocabulary.texts[token] or "", offset)


@given(
    text=TEXTS,
    stops=st.lists(TEXTS.map(lambda text: text[:3]), min_size=1, max_size=3),
    keep=st.booleans(),
)
def test_output_is_cut_at_the_stop_that_ends_first(tools, text, stops, keep):
    tokenizer, vocabulary = tools
    ids = tokenizer.encode(text, False)
    text = b"".join(vocabulary.pieces[token] for token in ids).decode()
    output, streamed, matched = (
        OutputText(
            vocabulary, [], Stops.of(stops, vocabulary, frozenset()), frozenset(), keep, False
        ),
        "",
        None,
    )
    for token in ids:
        if matched := output.add(token, True):
            break
        streamed += output.take(False)[0]
    streamed += output.take(True)[0]
    found = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
    end, start, stop = min(found, default=(len(text), len(text), None))
    assert (streamed, matched) == (text[: end if keep else start], stop)


@given(
    ids=st.lists(st.sampled_from([BOS, 70, 71, 250]), max_size=12), cuts=st.sets(st.integers(0, 12))
)
def test_a_special_token_in_a_stop_that_never_matches_leaves_no_trace(tools, ids, cuts):
    vocabulary, results = tools[1], []
    for matched in (vocabulary.special, frozenset()):
        stops = Stops.of(["<s><s>never"], vocabulary, matched)
        output, taken = OutputText(vocabulary, [], stops, vocabulary.special, False, False), []
        for place, token in enumerate(ids):
            assert not output.add(token, True)
            taken += [output.take(False)] if place in cuts else []
        texts, offsets = zip(*taken, output.take(True), strict=True)
        results.append(("".join(texts), [offset for each in offsets for offset in each]))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__[1] }}", "{{ messages.append(1) }}", "{% include 'x' %}"]
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="the chat template failed"):
        render(source, [], {}, False, 10)


def test_template_features_of_transformers():
    source = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}"
    source += "{% break %}{% endfor %}"
    assert render(source, [{"z": "<ż>", "a": 1}, {}], {}, False, 10) == '{"z": "<ż>", "a": 1}'
