import pytest

from fireyard.store.parameters import bind


@pytest.mark.parametrize(("expression", "result"), [
    (":n::integer + :n", 4),
    ("(ARRAY[5, 6, 7])[1:n] FROM (SELECT :n::integer AS n) AS bound", [5, 6]),
    ("(ARRAY[5, 6, 7])[:n]", 6),
    ("':text, it''s :n' || :n::integer", ":text, it's :n2"),
    (r"E'\' :text' || :n::integer", "' :text2"),
    ("$$ :text' $$ || $tag$ $$ :text $tag$ || :n::integer", " :text'  $$ :text 2"),
    (':n::integer AS "a :name"', 2),
    ("-- it's :text\n :n::integer /* :text */", 2),
    ("extract(day FROM make_interval(days := :n))", 2),
])  # fmt: skip
async def test_only_parameters_are_replaced(database, expression, result):
    assert await database.value(f"SELECT {expression}", n=2) == result


async def test_values_follow_their_names_in_any_order(database):
    assert await database.value("SELECT :query || :kind", kind="b", query="a") == "ab"


@pytest.mark.parametrize(("parameters", "message"), [
    ({}, r"missing \['id'\] or unused \[\]"),
    ({"id": "secret", "name": "secret"}, r"missing \[\] or unused \['name'\]"),
])  # fmt: skip
def test_a_mismatch_names_the_parameter_and_the_statement_but_no_value(parameters, message):
    with pytest.raises(TypeError, match=f"{message} in: SELECT :id") as raised:
        bind("SELECT :id", parameters)

    assert "secret" not in str(raised.value)
