import io
import sys

import numpy as np
import pytest
from PIL import Image

import graphrun
from graphrun.errors import LimitError
from graphrun.limits import Limits
from graphrun.ops.microsoft.tokenizer import tokenizer
from tests.ops.case import Case, i64, run_op


def strings(*texts):
    return np.array(texts, object)


def test_a_pattern_cannot_make_matching_backtrack():
    x = strings("a" * 10000, "a" * 10000 + "!")
    assert run_op("RegexFullMatch", x, pattern="(a+)+").tolist() == [True, False]


def test_without_re2_a_pattern_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)
    with pytest.raises(graphrun.GraphrunError, match="pip install google-re2"):
        run_op("RegexFullMatch", strings("a"), pattern="a+")


def test_patterns_have_the_meaning_of_re2_and_not_of_python():
    x = strings("é", "e", "e\n")
    assert run_op("RegexFullMatch", x, pattern=r"\w$").tolist() == [False, True, False]
    assert run_op("RegexFullMatch", x, pattern=r"\pL").tolist() == [True, True, False]


def test_splitting_on_whitespace_drops_it_at_both_ends():
    parts, counts = run_op("StringSplit", strings(" a\tb  c \n", ""), outputs=2, maxsplit=1)
    assert (parts.tolist(), counts.tolist()) == ([["a", "b  c"], ["", ""]], [2, 0])


@pytest.mark.parametrize(("locale", "upper"), [("en_US", "I"), ("tr_TR.UTF-8", "\u0130")])
def test_case_follows_the_locale(locale, upper):
    y = run_op("StringNormalizer", strings("i"), case_change_action="UPPER", locale=locale)
    assert y.tolist() == [upper]


def test_a_huge_skip_count_ends_at_the_length_of_the_row():
    pool = {"pool_int64s": [1, 2], "ngram_counts": [0, 0], "ngram_indexes": [0]}
    lengths = {"min_gram_length": 2, "max_gram_length": 2**62, "max_skip_count": 2**62}
    assert run_op("TfIdfVectorizer", i64([1, 1, 0, 2]), mode="TF", **pool, **lengths) == [2]


def encoded(pixels, file_format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format)
    return np.frombuffer(file.getvalue(), np.uint8)


NOISE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


@pytest.mark.parametrize(
    "stream", [encoded(NOISE)[:300], encoded(NOISE)[:0], encoded(NOISE, "GIF"), NOISE.ravel()]
)
def test_what_cannot_be_decoded_gives_an_empty_image(stream):
    assert run_op("ImageDecoder", stream).shape == (0, 0, 3)


def test_sixteen_bit_grey_is_scaled_down():
    stream = encoded(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert run_op("ImageDecoder", stream, pixel_format="Grayscale").tolist() == [
        [[0], [128], [255]]
    ]


def test_a_small_file_cannot_decode_past_the_memory_limit():
    case = Case("ImageDecoder", 20, (encoded(np.zeros((2000, 2000), np.uint8)),))
    model = graphrun.load(case.model(), engine="numpy", limits=Limits(max_memory=10**6))
    with pytest.raises(LimitError, match="memory limit"):
        model.run(case.feeds)


@pytest.mark.parametrize(
    "pattern",
    [
        *(r"[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\w+", r"[^ ,]+", r"\d", " ", r"\.", r"[\w']+"),
        *(r"\\", r"[\]a]", r"\s+", r"a|ab", r"[^\w\d]+", r"\w\w+\b", r"\+"),
    ],
)
def test_simple_patterns_cut_as_re2_does(pattern):
    rng = np.random.default_rng(0)
    alphabets = ["ab1_ ,.+-'\\]\n\v\x1c", "a1 \u00e9\u0663"] * 20
    texts = strings(*("".join(rng.choice(list(each), 12)) for each in alphabets))

    def tokens(form):
        ways = [{"tokenexp": form.format(pattern)}]
        ways += [{"separators": [form.format(x) for x in (r"\-+", pattern, ",")]}]
        return [tokenizer(texts, mark=0, mincharnum=1, pad_value="#", **x).tolist() for x in ways]

    assert tokens("{}") == tokens("(?:{})")  # RE2 gets any pattern that is in a group.
