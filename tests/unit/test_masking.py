"""Masking by fingerprint, checked against a plain search for the value."""

import asyncio
import base64
import html
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard.control.http.e2b.network.header_rules import secret_parts
from fireyard.gateway.credentials.masking import FingerprintIndex, Mask, MaskedStream
from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.model.fingerprints import fingerprints_of
from fireyard.model.gateway import SentValue

SECRET = "sk/0123456789+abcdef"
STARS = b"*" * len(SECRET)


def mask_of(*values, host="a.test", hosts=("a.test",)):
    index = FingerprintIndex([SentValue(hosts=hosts, fingerprints=fingerprints_of(values))])

    async def current_index():
        return index

    return Mask(host, index, current_index, TrafficRateLimiter(1e12), MemoryAccount())


async def streamed(mask, pieces, pauses=False):
    with MaskedStream(mask) as stream:
        passed = b""
        for piece in pieces:
            passed += await stream.feed(piece) + (await stream.pause() if pauses else b"")
        return passed + stream.finish()


@given(st.lists(st.sampled_from([b"ab", b"abab", b"cd", b"bcde", b"e", b"\n", b"*"])), st.data())
def test_values_are_masked_wherever_a_stream_is_cut_even_if_they_overlap(parts, data):
    whole, values = b"".join(parts), ["abab", "abcd", "bcdeabab"]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    pieces = [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    expected = bytearray(whole)
    for value in map(str.encode, values):
        for start in range(len(whole)):
            if whole.startswith(value, start):
                expected[start : start + len(value)] = b"*" * len(value)

    assert asyncio.run(streamed(mask_of(*values), pieces)) == expected


async def test_a_value_is_found_at_every_offset_of_a_long_reply():
    mask = mask_of(SECRET)

    for before in range(4096 - len(SECRET), 4098):
        assert await mask.redact(b"x" * before + SECRET.encode()) == b"x" * before + STARS


@pytest.mark.parametrize("cut", range(1, len(SECRET)))
async def test_a_host_that_pauses_inside_a_value_reveals_less_than_its_anchor(cut):
    pieces = [b"key: " + SECRET[:cut].encode(), SECRET[cut:].encode() + b"."]

    passed = await streamed(mask_of(SECRET), pieces, pauses=True)

    shown = cut if cut < 4 else 0
    assert passed == b"key: " + SECRET[:shown].encode() + STARS[shown:] + b"."


async def test_a_pause_releases_text_that_is_no_value():
    with MaskedStream(mask_of(SECRET)) as stream:
        assert await stream.feed(b"line\nprompt> ") == b"line\n"
        assert await stream.pause() == b"prompt> "


async def test_what_is_held_back_says_nothing_of_the_value():
    for guess in (b"data: sk/01", b"data: xx/99"):
        assert await MaskedStream(mask_of(SECRET)).feed(b"line\n" + guess) == b"line\n"


@pytest.mark.parametrize("before", [b"", b"a", b"ab"])
async def test_a_value_is_masked_in_base64_at_any_offset(before):
    covered = await mask_of(SECRET).redact(base64.b64encode(before + SECRET.encode() + b"tail"))

    assert covered.count(b"*") >= (len(SECRET) - 4) // 3 * 4


@pytest.mark.parametrize(
    "encode",
    [
        html.escape,
        quote,
        lambda value: value.encode().hex(),
        lambda value: json.dumps(value)[1:-1],
        lambda value: json.dumps(value)[1:-1].replace("&", "\\u0026"),
    ],
)
async def test_a_value_is_masked_in_common_encodings(encode):
    value = 'pässword & "more"'

    assert set(await mask_of(value).redact(encode(value).encode())) == {ord("*")}


async def test_a_value_is_masked_only_in_replies_from_its_own_hosts():
    hosts = ["*.a.test:8443"]

    assert await mask_of("admin", host="x.a.test", hosts=hosts).redact(b"admin") == b"*****"
    assert await mask_of("admin", host="b.test", hosts=hosts).redact(b"admin") == b"admin"


@pytest.mark.parametrize(
    ("header", "content", "masked"),
    [
        ("Authorization", "Bearer abcd", {"abcd"}),
        ("X-Custom", "f3a9c1d07be24e55a8", {"f3a9c1d07be24e55a8"}),
        ("Cookie", "id=f3a9c1d07be24e55a8; lang=en", {"f3a9c1d07be24e55a8", "lang=en"}),
        ("X-Tenant", "acme", set()),
        ("Content-Type", "application/json", set()),
        ("Anthropic-Beta", "prompt-caching-2024-07-31", set()),
    ],
)
def test_a_header_rule_has_its_long_words_masked_whatever_its_name(header, content, masked):
    assert secret_parts(header, content) == masked
