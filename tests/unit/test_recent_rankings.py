from types import SimpleNamespace

from fireyard.control.scheduling.ranking_cache import RankingCache

FIRST, SECOND = (SimpleNamespace(name=name, has_gateway=True) for name in ("first", "second"))


def test_a_small_fleet_is_ranked_for_every_create():
    rankings = RankingCache(lambda: 0)
    rankings.remember("shape", [FIRST], fleet_size=32)

    assert rankings.best("shape", {}) is None


def test_a_ranking_serves_its_own_shape_until_every_host_has_refused():
    rankings = RankingCache(lambda: 0)
    rankings.remember("shape", [FIRST, SECOND], fleet_size=33)

    assert rankings.best("another", {}) is None
    for host in (FIRST, SECOND):
        assert rankings.best("shape", {}) is host
        rankings.drop("shape", host)
    assert rankings.best("shape", {}) is None


def test_one_caller_renews_a_worn_ranking_and_none_gets_a_worn_out_one():
    now = 0
    rankings = RankingCache(lambda: now)
    rankings.remember("shape", [FIRST], fleet_size=500)

    now = 1.5
    assert [rankings.best("shape", {}) for _ in range(3)] == [None, FIRST, FIRST]
    now = 2.5
    assert [rankings.best("shape", {}) for _ in range(2)] == [None, None]
    rankings.remember("shape", [SECOND], fleet_size=500)
    now = 4
    assert [rankings.best("shape", {}) for _ in range(2)] == [None, SECOND]
