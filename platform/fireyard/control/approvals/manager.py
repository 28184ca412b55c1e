"""Recording the requests that gateways hold, and people's answers to those requests."""

import asyncio
import base64
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from fireyard.control.egress.enforcement import Egress
from fireyard.control.egress.gateway_requests import authenticate_gateway
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.guest.masking import masked
from fireyard.model import limits
from fireyard.model.approvals import AnswerApproval
from fireyard.model.credentials import CredentialInfo
from fireyard.model.errors import Code, ConflictError, FireyardError, ForbiddenError, NotFoundError
from fireyard.model.gateway import ApprovalOutcome, ApprovalPoll, HeldRequest
from fireyard.model.ids import redact_api_keys
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.egress import approvals, credentials
from fireyard.store.egress.approvals import ApprovalRow, Progress, ShownRequest
from fireyard.store.lifecycle import events
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import stored_objects
from fireyard.store.tenancy.keys import Caller

_SECRET_HEADER = re.compile(
    "auth|cookie|key|password|secret|session|signature|token", re.IGNORECASE
)
_READS_AT_ONCE = 8
_HANDOVER_POLL_SECONDS = 0.1
_ENDINGS = {
    "allowed": "was allowed",
    "denied": "was denied",
    "expired": "was not answered in time",
    "abandoned": "was abandoned: its client left, or its gateway restarted",
}


@dataclass(frozen=True)
class Approvals:
    """Stands between gateways, which poll, and people, who answer."""

    database: Database
    vault: Vault
    secrets: PlatformSecrets
    egress: Egress

    async def answer_gateway(self, sandbox_id: str, encrypted: bytes) -> bytes:
        """Answer an `ApprovalPoll` with an `ApprovalOutcome`."""
        sandbox, cipher, decrypted = await authenticate_gateway(
            self.database, self.secrets, sandbox_id, encrypted
        )
        outcome = await self._poll(sandbox, ApprovalPoll.model_validate_json(decrypted))
        return cipher.encrypt(outcome.model_dump_json().encode())

    async def get(self, caller: Caller, approval_id: str) -> ApprovalRow:
        """Return an approval that the caller may see."""
        if found := await approvals.find(self.database, caller, approval_id):
            return found
        detail = f"There is no approval {approval_id!r}. Run `fireyard approval list`."
        raise NotFoundError(Code.APPROVAL_NOT_FOUND, detail)

    async def answer(self, caller: Caller, approval_id: str, answer: AnswerApproval) -> ApprovalRow:
        """Record an answer. An allowance succeeds only once the gateway has taken it."""
        approval = await self.get(caller, approval_id)
        _require_approver(caller, approval)
        async with self.database.transaction() as transaction:
            given = (caller.id, answer.allow, answer.remember)
            if await approvals.answer(transaction, approval.id, *given) and not answer.allow:
                await _record_ending(transaction, approval.sandbox, approval.id, "denied")
        while (approval := await self.get(caller, approval_id)).status == "pending":
            await asyncio.sleep(_HANDOVER_POLL_SECONDS)
        wanted = ("allowed" if answer.allow else "denied", caller.id, answer.remember)
        if (approval.status, approval.answered_by, approval.remember) != wanted:
            detail = f"The request of approval {approval.id} {_ENDINGS[approval.status]}."
            raise ConflictError(Code.APPROVAL_CLOSED, f"{detail} This answer had no effect.")
        return approval

    async def close_lapsed(self) -> None:
        """Put the approvals that nobody will poll again on their sandboxes' timelines."""
        async with self.database.transaction() as transaction:
            for lapsed in await approvals.close_lapsed(transaction):
                await _record_ending(transaction, lapsed.sandbox_id, lapsed.id, lapsed.status)

    async def _poll(self, sandbox: SandboxRow, poll: ApprovalPoll) -> ApprovalOutcome:
        if poll.approval_id is None:
            earlier = await approvals.find_remembered(self.database, sandbox.id, poll.scope)
            return ApprovalOutcome(
                nonce=poll.nonce,
                status="allowed" if earlier else "pending",
                approval_id=earlier,
                is_remembered=earlier is not None,
            )
        if progress := await self._renew(sandbox, poll.approval_id):
            return ApprovalOutcome(
                nonce=poll.nonce,
                status=progress.status,
                approval_id=progress.id,
                is_remembered=progress.remember and progress.status == "allowed",
            )
        if poll.request is None:  # The database was restored from a backup.
            return ApprovalOutcome(nonce=poll.nonce, status="abandoned")
        is_added = await self._add(sandbox, poll.approval_id, poll.scope, poll.request)
        return ApprovalOutcome(nonce=poll.nonce, status="pending" if is_added else "too_many")

    async def _renew(self, sandbox: SandboxRow, approval_id: str) -> Progress | None:
        async with self.database.transaction() as transaction:
            progress = await approvals.poll(transaction, sandbox.id, approval_id)
            if progress and progress.has_changed:
                await _record_ending(transaction, sandbox.id, approval_id, progress.status)
        return progress

    async def _add(
        self, sandbox: SandboxRow, approval_id: str, scope: str, request: HeldRequest
    ) -> bool:
        shown = _show(request, await self._read_values(sandbox))
        async with self.database.transaction() as transaction:
            await stored_objects.lock_organisation(transaction, sandbox.organisation_id)
            if is_added := await approvals.add(
                transaction, sandbox, approval_id, scope, shown, request.seconds
            ):
                # Operators can read events, so the query and the body are left out.
                detail = f"Approval {approval_id}: {shown.method} {shown.url.partition('?')[0]}"
                await events.add(transaction, sandbox.id, "approval_requested", detail)
        return is_added

    async def _read_values(self, sandbox: SandboxRow) -> dict[str, str]:
        """Return the values of the sandbox's credentials, which a guest should never have."""
        values: dict[str, str] = {}

        async def read(credential: CredentialInfo) -> None:
            if source := await credentials.find_source(self.database, credential.id):
                with suppress(FireyardError):  # A value that cannot be read is also never sent.
                    value = await self.vault.read_credential(credential.id, source)
                    values[credential.name] = value
                    values[f"{credential.name}, encoded"] = quote(value, safe="")

        await for_each(await self.egress.credentials_of(sandbox), read, _READS_AT_ONCE)
        return values


def _require_approver(caller: Caller, approval: ApprovalRow) -> None:
    if caller.is_admin:
        return
    if not caller.can_approve:
        detail = (
            "This API key may not answer approvals. Use an admin key, or a key from "
            "`fireyard key create --can-approve`."
        )
        raise ForbiddenError(Code.FORBIDDEN, detail)
    if caller.id == approval.created_by_key:
        detail = f"This API key created sandbox {approval.sandbox}, so another key must answer."
        raise ForbiddenError(Code.FORBIDDEN, detail)


async def _record_ending(
    database: Database, sandbox_id: str, approval_id: str, status: str
) -> None:
    detail = f"The request of approval {approval_id} {_ENDINGS[status]}."
    await events.add(database, sandbox_id, f"approval_{status}", detail)


def _show(request: HeldRequest, values: dict[str, str]) -> ShownRequest:
    def safe(data: bytes, end: int | None = None) -> str:
        text = masked(data, values, 0, end or len(data), limits.MIN_CREDENTIAL_CHARACTERS)
        return redact_api_keys(text).replace("\0", "\ufffd")

    def header(name: str, value: str) -> tuple[str, str]:
        is_secret = _SECRET_HEADER.search(name)
        return name, f"[masked, {len(value)} bytes]" if is_secret else safe(value.encode("latin-1"))

    masks = {
        "url": safe(request.url.encode()),
        "headers": [header(*pair) for pair in request.headers],
        "body": safe(base64.b64decode(request.body_start), limits.SHOWN_BODY_BYTES),
    }
    return ShownRequest(**vars(request) | masks)
