"""Text that arrives in pieces becomes tokens that spell the joined text, with one BOS."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.frontend.sessions import context
from kvrelay.state import sessions
from kvrelay.state.records import SubrequestRecord

SERVED = SubrequestRecord(0, "1", 1, "done", None, "p", "d")
PIECES = st.lists(st.text("ab é\nthe🙂\u0301", min_size=1, max_size=5), min_size=1, max_size=6)


def after(model, pieces, generated=(), **options):
    session = context.new_session(model, "", options)
    for piece in pieces:
        fields = piece if isinstance(piece, dict) else {"prompt": piece}
        extended, generation, _ = context.extend(model, session, context.Piece.parse(model, fields))
        session = context.conclude(extended, generation.prompts[0], generated, SERVED)
        session = sessions.decode(sessions.encode(session))
    return list(session.token_ids)


def encode(model, text, add_special=True):
    return model.vocabulary.encode(text, add_special=add_special, limit=1000).ids


@pytest.fixture(scope="module", params=["model", "sentencepiece_model"])
def either(request):
    return request.getfixturevalue(request.param)


@settings(deadline=None, max_examples=60)
@given(PIECES)
def test_pieces_spell_their_joined_text_and_never_change_earlier_tokens(either, pieces):
    tokens = after(either, pieces)

    assert either.vocabulary.decode(tokens, skip_special=True) == "".join(pieces)
    earlier = after(either, pieces[:-1])
    assert tokens[: len(earlier)] == earlier


@settings(deadline=None, max_examples=60)
@given(PIECES)
def test_with_retokenize_it_does_not_matter_where_a_text_is_cut(either, pieces):
    assert after(either, pieces, retokenize=True) == encode(either, "".join(pieces))


def test_pieces_cut_before_a_space_give_the_tokens_of_the_whole(either):
    assert after(either, ["ab", " ab é", "", " a"]) == encode(either, "ab ab é a")


def test_retokenize_never_touches_generated_tokens_or_ids(model):
    th, e = encode(model, " th"), encode(model, "e")
    assert th + e != encode(model, " the")

    assert after(model, [th, "e"], retokenize=True) == th + e
    assert after(model, ["a", "e"], th, retokenize=True) == encode(model, "a") + th + e + th
    dropped = after(model, [" th", "e"], [9], retokenize=True, keep_output="none")
    assert dropped == encode(model, " the")


@pytest.mark.parametrize("retokenize", [False, True])
def test_only_a_first_piece_of_text_gets_a_bos(sentencepiece_model, retokenize):
    def count(*pieces):
        return after(sentencepiece_model, pieces, retokenize=retokenize).count(1)

    assert count("a", "b", {"prompt": "a", "add_special_tokens": True}) == 1
    assert count("<s>a", "b") == count([1], "a") == 1
    assert count([70], "a") == count({"prompt": "a", "add_special_tokens": False}, "b") == 0
