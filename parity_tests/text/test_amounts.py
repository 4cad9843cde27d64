"""Amounts keep their value, unit and bound, and correct translations of them are accepted."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity_tests.text.fake_models import FakeTranslator, build_lookup_model, replace_kana
from reference.text.amounts import find_amounts, format_amount
from reference.text.consistency import find_unmatched_numbers
from reference.text.numerals import find_numerals, format_number

JA_ZH = ("ja", "zh")
ZH_EN = ("zh", "en")
EN_FR = ("en", "fr")


def is_accepted(source, hypothesis, langs):
    translator = FakeTranslator(lambda sentence: hypothesis, langs)
    translation = translator.translate(source, beam=1)
    return translation.text == hypothesis and not translation.warnings and translator.search_count == 1


@pytest.mark.parametrize(
    ("source", "correct", "incorrect", "langs"),
    [
        ("切手を5枚", "五张邮票", "六张邮票", JA_ZH),
        ("1日3回飲む", "每天喝三次", "喝三次", JA_ZH),
        ("2錠飲む", "吃两片", "吃二十片", JA_ZH),
        ("3割引です", "打七折", "打三折", JA_ZH),
        ("15%オフだ", "打85折", "便宜15元", JA_ZH),
        ("15%オフだ", "优惠15%", "关闭15%", JA_ZH),
        ("8兆円だ", "是8万亿日元", "是8兆日元", JA_ZH),
        ("数十億円だ", "几十亿日元", "几十万日元", JA_ZH),
        ("1万2千円だ", "一万二日元", "1万2日元", JA_ZH),
        ("800円だ", "是800日元", "是800元", JA_ZH),
        ("0.5mgだ", "是0.5毫克", "是0.5克", JA_ZH),
        ("重さは4㎏だ", "重4公斤", "重四公斤", JA_ZH),
        ("気温は-5度", "气温零下五度", "气温5度", JA_ZH),
        ("3〜5万人だ", "3万至5万人", "3至5人", JA_ZH),
        ("午後3時30分だ", "15点半", "4点半", JA_ZH),
        ("令和5年だ", "是2023年", "是5年", JA_ZH),
        ("1980年代だ", "20世纪80年代", "90年代", JA_ZH),
        ("二〇二四年だ", "是2024年", "是2042年", JA_ZH),
        ("二○二六年だ", "是二〇二六年", "是26年", JA_ZH),
        ("水曜の2時だ", "周三两点", "周三三点", JA_ZH),
        ("3回、2錠だ", "三次，两片", "两次，三片", JA_ZH),
        ("7個と7本だ", "7个和7根", "7个和几根", JA_ZH),
        ("横12cm、縦8cmだ", "宽12厘米，高8厘米", "宽12厘米，高8厘米，8厘米", JA_ZH),
        ("40豪ドルだ", "是40澳元", "是40美元", JA_ZH),
        ("40カナダ・ドルだ", "是40加拿大元", "是40元", JA_ZH),
        ("9ペソだ", "是9比索", "是9卢比", JA_ZH),
        ("6キロワットだ", "是6千瓦", "是6公里", JA_ZH),
        ("90キロカロリーだ", "是90大卡", "是90卡路里", JA_ZH),
        ("2キロ太った", "胖了2公斤", "胖了2公里", JA_ZH),
        ("2キロ泳いだ", "游了2公里", "游了2公斤", JA_ZH),
        ("罰金は8ポンドだ", "罚款8英镑", "罚款8磅", JA_ZH),
        ("水温は20℃だ", "水温20度", "水温20米", JA_ZH),
        ("12歳未満は無料", "不满12岁免费", "12岁免费", JA_ZH),
        ("12歳未満は無料", "12岁以下免费", "不到了，12岁以上免费", JA_ZH),
        ("4人以上で割引", "至少4人有折扣", "4人有折扣", JA_ZH),
        ("2回まで使える", "最多可用两次", "可用两次", JA_ZH),
        ("1日3回、1回4錠だ", "每天3次，每次4片", "每天3次，4片", JA_ZH),
        ("水位が2mまで上がった", "水位升到2米", "水位升了2米", JA_ZH),
        ("7日間休む", "休息7天", "休息7年", JA_ZH),
        ("あと7日だ", "还有7天", "还有7个月", JA_ZH),
        ("来月7日に休む", "下月7号休息", "下月休息7天", JA_ZH),
        ("6月4日（水）だ", "是6月4日（周三）", "是6月4日（水）", JA_ZH),
        ("日曜に日曜大工をする", "周日做木工", "做木工", JA_ZH),
        ("日曜大工と月曜の会", "木工和周一的会", "木工和月的会", JA_ZH),
        ("At least 3 days", "至少3天", "3天", ("en", "zh")),
        ("不到5公里", "Under 5 kilometers", "Under 5 miles", ZH_EN),
        ("有3万人", "There are 30,000 people", "There are 3 people", ZH_EN),
        ("要两万亿元", "2 trillion yuan", "2 billion yuan", ZH_EN),
        ("3月有5天假", "Five days off in March", "Six days off in March", ZH_EN),
        ("It is 1,500.5 km", "C'est 1 500,5 km", "C'est 1,500 km", EN_FR),
        ("Take 3 pills", "Prenez trois pilules", "Prenez des pilules", EN_FR),
        ("About 2 billion", "Environ 2 milliards", "Environ 2 billions", EN_FR),
        ("300만 명", "300万人", "400万人", ("ko", "ja")),
    ],
)
def test_a_correct_amount_is_accepted_and_an_incorrect_one_is_rejected(source, correct, incorrect, langs):
    assert is_accepted(source, correct, langs)
    assert not is_accepted(source, incorrect, langs)


@pytest.mark.parametrize(
    "text",
    [
        "十分です",
        "一緒に",
        "千葉",
        "六本木",
        "八百屋",
        "万一",
        "二日酔い",
        "四日市",
        "二三日",
        "九州",
        "十人十色",
        "五十嵐さん",
    ],
)
def test_a_name_or_an_idiom_has_no_amount(text):
    assert not [amount for amount in find_amounts(text, "ja") if amount.is_certain]


@pytest.mark.parametrize(
    ("source", "expected", "langs"),
    [
        ("3兆5000億円", "3.5万亿日元", JA_ZH),
        ("3兆円", "3兆日圓", ("ja", "zh-TW")),
        ("数百億ドル", "数百亿美元", JA_ZH),
        ("一万二千三百四十五人", "12,345", JA_ZH),
        ("￥1,200", "￥1,200", JA_ZH),
        ("マイナス0.50度", "-0.50", JA_ZH),
        ("2割引き", "8折", JA_ZH),
        ("平成元年と昭和64年", "1989", JA_ZH),
        ("20豪ドル", "20澳大利亚元", JA_ZH),
        ("20ルピー", "20卢比", JA_ZH),
        ("3ヘクタール", "3 hectares", ("ja", "en")),
        ("三万亿", "3兆", ("zh", "ja")),
        ("1.5亿", "150,000,000", ZH_EN),
        ("12,345.6 kg", "12 345,6 kg", EN_FR),
    ],
)
def test_an_amount_is_formatted_for_the_target_language(source, expected, langs):
    [amount] = [amount for amount in find_amounts(source, langs[0]) if amount.is_certain]
    assert format_amount(amount, langs) == expected


@given(st.integers(0, 99_999), st.integers(-2, 14), st.sampled_from(["ja", "zh", "zh-TW", "en", "fr", "ko"]))
def test_a_formatted_number_parses_to_the_same_value(significand, exponent, language):
    value = Decimal(significand).scaleb(exponent)
    assert [numeral.value for numeral in find_numerals(format_number(value, language), language)] == [value]


def test_a_day_of_the_month_reaches_the_model_as_a_full_date():
    translator = FakeTranslator(build_lookup_model({"11月23日に出発する": "于 11 月 23 号出发"}))
    assert translator.translate("八日に出発する").text == "于 8日出发"


@pytest.mark.parametrize(("output", "expected"), [("42岁免费", "不满12岁免费"), ("42岁以下免费", "12岁以下免费")])
def test_a_bound_is_added_only_if_the_model_omits_it(output, expected):
    translator = FakeTranslator(build_lookup_model({"42歳未満は無料": output}))
    assert translator.translate("12歳未満は無料").text == expected


@pytest.mark.parametrize(
    ("line", "units"), [("残りは4キロだ", "kilometer or kilogram"), ("4ポンドある", "GBP or pound")]
)
def test_a_unit_that_the_sentence_leaves_ambiguous_gets_a_warning(line, units):
    assert any(units in warning for warning in FakeTranslator(replace_kana).translate(line).warnings)


def test_corpus_numbers_are_compared_by_value_alone():
    assert find_unmatched_numbers("3万円で5個", "3万元买7个", JA_ZH) == (["5"], ["7"])


def test_an_endpoint_is_not_written_as_a_maximum():
    translator = FakeTranslator(build_lookup_model({"42度まで冷えた": "冷却42度"}))
    assert translator.translate("3度まで冷えた").text == "冷却到3度"


@pytest.mark.parametrize("word", ["超过", "不到"])
def test_a_bound_is_not_added_next_to_one_that_contradicts_it(word):
    translator = FakeTranslator(build_lookup_model({"参加は42名以内だ": f"参加{word}42人"}))
    translation = translator.translate("参加は9名以内だ")
    assert word not in translation.text
    assert "pieces" in translation.fallbacks
