"""The loop of docs/examples/chat.py, on a decoder whose every answer depends on all it has read."""

import graphrun
from docs.examples import chat
from tests.validation.graphs import model

WORDS = 11
# It caches each token times its position, and predicts the cache's sum plus the mask's.
DECODER = f"""
g (int64[1, n] input_ids, int64[1, total] attention_mask, int64[1, n] position_ids,
   float[1, 1, past, 64] "past_key_values.0.key")
  => (float[1, 1, {WORDS}] logits, float[1, 1, total, 64] "present.0.key")
  <int64[4] column = {{1, 1, -1, 1}}, int64[4] heads = {{1, 1, 1, 64}}, int64 size = {{64}},
   int64 words = {{{WORDS}}}, float[2] off_on = {{0, 1}}>
{{
    weighted = Mul(input_ids, position_ids)
    floats = Cast<to = 1>(weighted)
    rows = Reshape(floats, column)
    new = Expand(rows, heads)
    "present.0.key" = Concat<axis = 2>("past_key_values.0.key", new)
    cached = ReduceSum<keepdims = 0>("present.0.key")
    whole = Cast<to = 7>(cached)
    history = Div(whole, size)
    length = ReduceSum(attention_mask)
    sum = Add(history, length)
    token = Mod(sum, words)
    logits = OneHot(token, words, off_on)
}}"""


def predicted(history):
    return (sum(at * token for at, token in enumerate(history)) + len(history)) % WORDS


def test_each_turn_goes_on_from_all_before_it(engine, monkeypatch):
    monkeypatch.setattr(chat, "LONGEST_REPLY", 6)
    conversation = chat.Conversation(graphrun.load(model(DECODER), engine=engine))
    history, were_cut = [], set()
    for question in ([3, 1, 4], [1], [5, 9], [6, 5, 3, 5], [8], [9, 7]):
        history += question
        reply = list(conversation.reply(question))
        for token in reply:
            assert token == predicted(history) != chat.END_OF_TURN
            history.append(token)
        were_cut.add(is_cut := predicted(history) != chat.END_OF_TURN)
        assert len(reply) == 6 or not is_cut
        history.append(chat.END_OF_TURN)
    assert were_cut == {True, False}
