"""Parses and answers a request that has arrived over a link."""

import logging
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from collectors.link.base import Ask
from collectors.requests import Answer, Request

log = logging.getLogger(__name__)

_ADAPTER: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])


async def answer_remote(fields: Mapping[str, object], answer: Ask, skew_s: float) -> Answer:
    """Parse `fields` as a request and pass it to `answer`. Any error becomes an `Answer` too.

    `skew_s` is the bot's time minus the node's. It converts `expires` to the node's clock.
    """
    try:
        request = _ADAPTER.validate_python(fields)
    except ValidationError:
        return Answer(
            id=str(fields.get("id"))[:256] or "?",  # an answer's id must have 1 to 256 characters
            refusal="its collector does not know this request; upgrade gpuward on that node",
        )
    try:
        return await answer(request.model_copy(update={"expires": request.expires - skew_s}))
    except Exception:
        log.exception("Could not answer a %s request.", request.type)
        return Answer(id=request.id, failure="its collector failed; see the collector's log")
