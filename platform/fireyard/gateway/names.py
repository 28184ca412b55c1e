"""The guest's only resolver.

Nothing of a query is passed on but an allowed name and a type. A name that is not allowed gets the
gateway's own address, so that the request which follows is told why, instead of failing to resolve.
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

from fireyard.gateway.journal import Attempt
from fireyard.gateway.memory import MemoryLimitError
from fireyard.gateway.outside import UnknownNameError
from fireyard.gateway.refusal import RefusalError
from fireyard.gateway.tenant import Tenant
from fireyard.model.destinations import parse_name
from fireyard.model.gateway import GATEWAY_ADDRESS

QUERY_BYTES = 1024

_PASSED_ON = {RdataType[name] for name in ("A", "CAA", "CNAME", "MX", "NS", "SOA", "SRV", "TXT")}
_PLAIN_UDP_BYTES = 512
_LARGE_UDP_BYTES = 1232
_TCP_BYTES = 65_535
_LONGEST_TTL = 60
_PARSED_GROWTH = 200  # A compressed name of two bytes becomes several objects.
_RECORD_BYTES = 8192  # What each counts as, for the time that it takes.


async def answer(tenant: Tenant, packet: bytes, over_tcp: bool) -> bytes | None:
    """Return the answer to a query, or None if the query is to be dropped."""
    with suppress(MemoryLimitError), tenant.memory.claim(_PARSED_GROWTH * len(packet)):
        return await _answer(tenant, packet, over_tcp)
    return None


async def _answer(tenant: Tenant, packet: bytes, over_tcp: bool) -> bytes | None:
    try:
        query = dns.message.from_wire(packet)
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        reply.set_rcode(Rcode.NOTIMP)
    # Guests have no IPv6 and must not hide their server name, so AAAA and HTTPS stay empty.
    elif query.question[0].rdtype in _PASSED_ON and query.question[0].rdclass == dns.rdataclass.IN:
        await _fill(tenant, reply)
    size = _LARGE_UDP_BYTES if query.payload >= _LARGE_UDP_BYTES else _PLAIN_UDP_BYTES
    return reply.to_wire(max_size=_TCP_BYTES if over_tcp else size, prefer_truncation=True)


async def _fill(tenant: Tenant, reply: dns.message.Message) -> None:
    question = reply.question[0]
    try:
        name = parse_name(question.name.to_text())
    except ValueError:
        name = ""
    if "." not in name:
        return reply.set_rcode(Rcode.NXDOMAIN)
    attempt = Attempt("dns", name)
    verdict = tenant.router.judge(name, None)
    if not verdict.is_allowed:
        return _refuse(tenant, reply, attempt, verdict.rule)
    try:
        found = await tenant.shared.outside.look_up(name, question.rdtype, tenant.share)
    except RefusalError as error:
        tenant.note(attempt, True, f"{verdict.rule}, but {error.rule}")
        is_unknown = isinstance(error, UnknownNameError)
        return reply.set_rcode(Rcode.NXDOMAIN if is_unknown else Rcode.SERVFAIL)
    records = list(found or ())
    tenant.allowance.charge(len(records) * _RECORD_BYTES)
    if records and question.rdtype == RdataType.A:
        objections = [tenant.router.find_objection(IPv4Address(r.address), None) for r in records]
        records = [record for record, no in zip(records, objections, strict=True) if not no]
        if not records:
            return _refuse(tenant, reply, attempt, str(objections[0]))
    tenant.note(attempt, True, verdict.rule)
    if found:
        ttl = min(found.ttl, _LONGEST_TTL)
        reply.answer.append(dns.rrset.from_rdata_list(question.name, ttl, records))
    return None


def _refuse(tenant: Tenant, reply: dns.message.Message, attempt: Attempt, rule: str) -> None:
    tenant.note(attempt, False, rule)
    question = reply.question[0]
    if reply.edns >= 0:
        why = dns.edns.EDEOption(dns.edns.EDECode.BLOCKED, f"Fireyard: {rule}"[:200])
        reply.use_edns(0, options=[why])
    if question.rdtype == RdataType.A:
        reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", GATEWAY_ADDRESS))
    else:
        reply.set_rcode(Rcode.REFUSED)
