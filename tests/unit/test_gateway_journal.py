"""Egress decisions on their way from a gateway process to control."""

import os
from datetime import UTC, datetime

import pytest

from fireyard.gateway.journal import Attempt, Journal
from fireyard.model.network import EgressDecision
from fireyard.worker.egress.decision_queue import DecisionQueue


@pytest.fixture
def file():
    descriptor = os.memfd_create("decisions")
    yield descriptor
    os.close(descriptor)


def journal_in(file):
    journal = Journal(lambda *_: None)
    journal.use_file(os.dup(file))
    return journal


def note(journal, *hosts, sandbox="box"):
    for host in hosts:
        journal.record(sandbox, Attempt("https", host, 443, "GET", "/"), True, "rule", ("token",))


def report(journal):
    with journal.reporting() as decisions:
        return [(d.host, d.count) for listed in decisions.values() for d in listed]


def test_the_next_process_reports_what_a_dead_one_had_not(file):
    dead = journal_in(file)
    note(dead, "reported")
    with dead.reporting():
        note(dead, "a", "b", "a")
    os.pwrite(file, b'000000000001{"cut sho', os.fstat(file).st_size)

    successor = journal_in(file)

    assert report(successor) == [("a", 2), ("b", 1)]
    assert (report(journal_in(file)), os.fstat(file).st_size) == ([], 0)


def test_a_process_that_reconnects_repeats_nothing_and_fills_a_new_workers_file(file):
    journal = journal_in(file)
    note(journal, "a")
    journal.use_file(os.dup(file))
    journal.use_file(new_file := os.memfd_create("decisions"))

    assert report(journal_in(new_file)) == [("a", 1)]


def test_a_report_that_is_not_sent_is_kept(file):
    journal = journal_in(file)
    note(journal, "a")

    with pytest.raises(ConnectionError), journal.reporting():
        raise ConnectionError

    assert report(journal_in(file)) == report(journal) == [("a", 1)]


def decisions(*hosts):
    now = datetime.now(UTC)
    return [EgressDecision(at=now, is_allowed=True, protocol="dns", host=h, rule="") for h in hosts]


def hosts_in(taken):
    return {sandbox: "".join(d.host for d in listed) for sandbox, listed in taken.items()}


def test_a_noisy_sandbox_neither_delays_nor_displaces_a_quiet_ones_decisions():
    queue = DecisionQueue(limit=6)
    queue.add({"noisy": decisions(*"abc"), "quiet": decisions("q")})
    queue.add({"noisy": decisions(*"defg")})

    taken = queue.take(3)
    assert hosts_in(taken) == {"noisy": "cd", "quiet": "q"}
    queue.put_back(taken)
    assert hosts_in(queue.take(100)) == {"noisy": "cdefg", "quiet": "q"}
