"""The DNS server, which is a guest's only resolver.

Only an allowed name and a record type are forwarded from a query. A denied name resolves to the
gateway's own address, so that the request which follows gets an explanation instead of a DNS
failure.
"""

from contextlib import suppress
from ipaddress import IPv4Address

import dns.edns
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rdataclass
import dns.rrset
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.journal import Attempt
from fireyard.gateway.outbound.dialer import UnknownNameError
from fireyard.gateway.quotas.memory import MemoryLimitError
from fireyard.model.destinations import parse_name
from fireyard.model.gateway import GATEWAY_ADDRESS

QUERY_BYTES = 1024

_FORWARDED = {RdataType[name] for name in ("A", "CAA", "CNAME", "MX", "NS", "SOA", "SRV", "TXT")}
_PLAIN_UDP_BYTES = 512
_LARGE_UDP_BYTES = 1232
_TCP_BYTES = 65_535
_LONGEST_TTL = 60
_PARSED_GROWTH = 200  # A compressed name of two bytes becomes several objects.
_RECORD_BYTES = 8192  # The rate limiter's charge for the CPU time of one record.


async def answer(sandbox: SandboxContext, packet: bytes, over_tcp: bool) -> bytes | None:
    """Return the answer to a query, or None if the query is to be dropped."""
    with suppress(MemoryLimitError), sandbox.memory.claim(_PARSED_GROWTH * len(packet)):
        return await _answer(sandbox, packet, over_tcp)
    return None


async def _answer(sandbox: SandboxContext, packet: bytes, over_tcp: bool) -> bytes | None:
    try:
        query = dns.message.from_wire(packet)
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        reply.set_rcode(Rcode.NOTIMP)
    # Guests have no IPv6 and must not hide their server name, so AAAA and HTTPS stay empty.
    elif query.question[0].rdtype in _FORWARDED and query.question[0].rdclass == dns.rdataclass.IN:
        await _fill(sandbox, reply)
    size = _LARGE_UDP_BYTES if query.payload >= _LARGE_UDP_BYTES else _PLAIN_UDP_BYTES
    return reply.to_wire(max_size=_TCP_BYTES if over_tcp else size, prefer_truncation=True)


async def _fill(sandbox: SandboxContext, reply: dns.message.Message) -> None:
    question = reply.question[0]
    try:
        name = parse_name(question.name.to_text())
    except ValueError:
        name = ""
    if "." not in name:
        return reply.set_rcode(Rcode.NXDOMAIN)
    attempt = Attempt("dns", name)
    verdict = sandbox.router.evaluate(name, None)
    if not verdict.is_allowed:
        return _deny(sandbox, reply, attempt, verdict.rule)
    if verdict.needs_approval:  # A name can carry data, so even the lookup waits for the approval.
        sandbox.record_decision(attempt, True, verdict.rule)
        if question.rdtype == RdataType.A:
            _answer_with_gateway(reply)
        return None
    try:
        found = await sandbox.shared.dialer.look_up(name, question.rdtype, sandbox.resources)
    except DenialError as error:
        sandbox.record_decision(attempt, True, f"{verdict.rule}, but {error.rule}")
        is_unknown = isinstance(error, UnknownNameError)
        return reply.set_rcode(Rcode.NXDOMAIN if is_unknown else Rcode.SERVFAIL)
    records = list(found or ())
    sandbox.rate_limiter.charge(len(records) * _RECORD_BYTES)
    if records and question.rdtype == RdataType.A:
        reasons = [sandbox.router.find_denial_reason(IPv4Address(r.address), None) for r in records]
        records = [r for r, reason in zip(records, reasons, strict=True) if not reason]
        if not records:
            return _deny(sandbox, reply, attempt, str(reasons[0]))
        for record in records:
            sandbox.names.add(name, IPv4Address(record.address))
    sandbox.record_decision(attempt, True, verdict.rule)
    if found:
        ttl = min(found.ttl, _LONGEST_TTL)
        reply.answer.append(dns.rrset.from_rdata_list(question.name, ttl, records))
    return None


def _deny(sandbox: SandboxContext, reply: dns.message.Message, attempt: Attempt, rule: str) -> None:
    sandbox.record_decision(attempt, False, rule)
    question = reply.question[0]
    if reply.edns >= 0:
        why = dns.edns.EDEOption(dns.edns.EDECode.BLOCKED, f"Fireyard: {rule}"[:200])
        reply.use_edns(0, options=[why])
    if question.rdtype == RdataType.A:
        _answer_with_gateway(reply)
    else:
        reply.set_rcode(Rcode.REFUSED)


def _answer_with_gateway(reply: dns.message.Message) -> None:
    name = reply.question[0].name
    reply.answer.append(dns.rrset.from_text(name, 0, "IN", "A", GATEWAY_ADDRESS))
