"""Renders the chat pages. A refused form is stored and shown after a redirect.

So no page is the answer to a post, and Back, Forward and reload never resubmit one.
"""

from collections.abc import Mapping

from fastapi import Response
from starlette.datastructures import URL

from domain.arena.console_chat import CHAT_LIFETIME, RefusedForm
from domain.errors import NotFound, PaddockError
from paddock.api.request_limits import DEVELOPER_UPLOAD_DIVISOR
from paddock.console.pages import page, redirect
from paddock.console.visitor import Visitor


def refuse(
    visitor: Visitor,
    url: str,
    field: str,
    error: PaddockError,
    values: Mapping[str, str] | None = None,
) -> Response:
    """Go back to `url`, with `error` beside `field` and with `values` filled in again."""
    refusal = RefusedForm(
        status=error.http_status, field=field, message=str(error), values=dict(values or {})
    )
    refusal_id = visitor.context.ledger.chats.save_refusal(refusal, visitor.voter.uid)
    # The fragment scrolls to the field, with or without JavaScript.
    return redirect(str(URL(url).include_query_params(refused=refusal_id).replace(fragment=field)))


def render(
    visitor: Visitor, template: str, missing: NotFound | None, **variables: object
) -> Response:
    """A page, with the refusal that its URL names and with that refusal's status.

    With `missing`, it stands in for a page that was not found, as a place to go on from.
    """
    refusal = _named_refusal(visitor)
    status = missing.http_status if missing else refusal.status if refusal else 200
    return page(
        visitor,
        template,
        status,
        refusal=refusal,
        missing=missing,
        retention_days=CHAT_LIFETIME.days,
        max_file_megabytes=visitor.context.settings.max_upload_mb / DEVELOPER_UPLOAD_DIVISOR,
        **variables,
    )


def _named_refusal(visitor: Visitor) -> RefusedForm | None:
    refusal_id = visitor.request.query_params.get("refused", "")
    if not refusal_id.isalnum():
        return None
    return visitor.context.ledger.chats.refusal(refusal_id, visitor.voter.uid)
