"""Answering a request that has come from another machine."""

import logging
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from collectors.link.base import Ask
from collectors.requests import Answer, Request

log = logging.getLogger(__name__)

_ADAPTER: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])


async def answer_remote(fields: Mapping[str, object], answer: Ask, skew_s: float) -> Answer:
    try:
        request = _ADAPTER.validate_python(fields)
    except ValidationError:
        return Answer(
            id=str(fields.get("id"))[:256] or "?",
            refusal="its collector does not know this request; upgrade gpuward on that node",
        )
    try:
        return await answer(request.model_copy(update={"expires": request.expires - skew_s}))
    except Exception:
        log.exception("Could not answer a %s request.", request.type)
        return Answer(id=request.id, failure="its collector failed; see the collector's log")
