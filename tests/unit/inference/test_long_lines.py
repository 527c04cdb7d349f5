"""Where a line that is too long for the model is cut."""

from fsdp_mt.translation.line_parts import cut


def test_a_long_line_is_cut_after_a_sentence_or_else_a_word():
    def parts(text, limit):
        return ["".join(part) for part in cut(text.replace("_", "▁").split(), limit)]

    assert parts("_a _b _c . _d _e _f", 6) == ["▁a▁b▁c.", "▁d▁e▁f"]
    assert parts("_a _b _c _3 . 5 _d", 5) == ["▁a▁b▁c", "▁3.5▁d"]
    assert parts("a b c d e", 2) == ["ab", "cd", "e"]
