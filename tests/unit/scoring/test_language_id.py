"""The share of lines in the wrong language."""

import pytest

from fsdp_mt.scoring.language_id import wrong_language

ENGLISH = "The children are playing in the garden behind the old house."


@pytest.mark.parametrize(
    ("codes", "line"),
    [
        ("de deu ger de_DE deu_Latn German", "Die Kinder spielen im Garten hinter dem alten Haus."),
        ("zh zho cmn zh_TW zho_Hans zho_Hant", "孩子们正在老房子后面的花园里玩。"),
        ("ja jpn_Jpan ja_XX", "子どもたちは古い家の裏の庭で遊んでいます。"),
        ("ko kor_Hang ko_KR", "아이들이 오래된 집 뒤의 정원에서 놀고 있습니다."),
        ("no nb nob_Latn", "Barna leker ikke i hagen bak det gamle huset nå, sier hun."),
        ("tl fil tgl_Latn", "Naglalaro ang mga bata sa hardin sa likod ng lumang bahay."),
        ("ar arb_Arab ar_AR", "يلعب الأطفال في الحديقة التي تقع خلف المنزل القديم."),
    ],
)
def test_any_code_of_a_language_works(codes, line):
    shares = {code: wrong_language([line, line, line, ENGLISH], code) for code in codes.split()}
    assert shares == dict.fromkeys(codes.split(), 0.25)


@pytest.mark.parametrize("code", ["bem_Latn", "tgt", "xx", "zxx", "hin_Latn", "ace_Arab"])
def test_an_unknown_language_or_script_has_no_share(code):
    assert wrong_language([ENGLISH], code) is None


def test_a_line_in_no_language_is_not_in_a_wrong_one():
    assert wrong_language(["", "12.5 %", "…", ENGLISH], "de") == 0.25
