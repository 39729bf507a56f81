"""The search that the URL names."""

from rollscope.dashboard.data import NothingToShow
from rollscope.dashboard.ui import url_state
from rollscope.queries.conversation.search import Query


def query() -> Query | None:
    if (text := url_state.text("text")) is None:
        return None
    found = Query(text, regex=bool(url_state.text("regex")), role=url_state.text("role"))
    try:
        found.check()
    except ValueError as error:
        raise NothingToShow("That search cannot be used.", str(error)) from None
    return found
