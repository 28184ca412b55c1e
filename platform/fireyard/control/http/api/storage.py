"""Operators' routes for the object store."""

from typing import Annotated

from fastapi import APIRouter, Query

from fireyard.control.http.shared.dependencies import AnOperator, TheServices
from fireyard.control.storage.verify import verify_page
from fireyard.model.storage import StorageCheck

router = APIRouter(tags=["storage"])


@router.get("/v1/storage/check")
async def verify_storage(
    services: TheServices,
    _: AnOperator,
    after: Annotated[
        str, Query(pattern=r"^[a-z0-9/]{0,128}$", description="The `next` of the previous reply.")
    ] = "",
    quick: Annotated[
        bool, Query(description="Read only the objects whose size or version has changed.")
    ] = False,
) -> StorageCheck:
    """Check that one page of the stored objects exists and is intact.

    Repeat the request until `next` is null. The next save of a running sandbox stores the content
    of any damaged pack again.
    """
    return await verify_page(services.database, services.bucket, after, quick)
