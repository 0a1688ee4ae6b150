import pytest

import seqio_vocabs as sv
from seqio_vocabs.editing.words import Word, read_words

CLEAN = [Word("潮汐", ("潮汐",)), Word("sea fan", ("sea fan", " sea fan"))]


@pytest.mark.parametrize(
    "content",
    [
        "潮汐\nsea fan\n",
        "\ufeff潮汐\r\n\r\nsea fan\r\n潮汐",
        "\n  潮汐\u3000\rsea fan\t\n\ufeffsea fan\u00a0\n",
    ],
)
def test_an_untidy_file_reads_as_the_clean_list(content, tmp_path):
    (tmp_path / "words.txt").write_bytes(content.encode())
    assert read_words(tmp_path / "words.txt") == read_words(["潮汐", "sea fan"]) == CLEAN


def test_a_piece_says_whether_a_space_comes_first():
    assert read_words(["▁kelp", "▁▁"]) == [Word("▁kelp", (" kelp",))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "holds no words"),
        ("kelp\n潮汐".encode("gbk"), "line 2: not UTF-8"),
        ("潮汐".encode("utf-16"), "line 1: not UTF-8"),
        ("\nkelp".encode("utf-16-le"), "line 2: .* in UTF-8"),
        (b"kelp\ncrab\t12\n", "line 2: .*without counts"),
    ],
)
def test_a_bad_file_is_refused(content, message, tmp_path):
    (tmp_path / "words.txt").write_bytes(content)
    with pytest.raises(sv.DataError, match=message):
        read_words(tmp_path / "words.txt")


def test_bad_arguments_are_refused():
    with pytest.raises(sv.DataError, match="pass it in a list"):
        read_words("潮汐")
    with pytest.raises(sv.DataError, match="entry 2: 7 isn't a string"):
        read_words(["kelp", 7])


def test_a_set_has_the_same_order_in_every_process():
    words = [f"kelp{number:02}" for number in range(20)]
    assert read_words(set(words)) == read_words(frozenset(words)) == read_words(words)
    assert read_words(dict.fromkeys(words[::-1]).keys()) == read_words(words[::-1])
    with pytest.raises(sv.DataError, match="7 isn't a string"):
        read_words({"kelp", 7})
