"""The HTTP client that every outgoing request goes through."""

import asyncio

import pytest
from servers import MockApp

from sapwood.net.client import HttpClient, UnreachableError

KEY = "Zq7-a-key-for-tests"


@pytest.mark.parametrize(
    ("statuses", "last", "tries"), [([503, None, 429, 200], 200, 4), ([400, 200], 400, 1), ([500] * 5, 500, 4)]
)
def test_only_a_busy_failing_or_silent_server_is_tried_again(statuses, last, tries):
    replies = iter([status and (status, {}) for status in statuses])
    with MockApp(lambda body: next(replies)) as app:
        assert HttpClient("the app", app.url).post_retrying("/rollout", {}, [0, 0, 0]).status == last
    assert len(app.bodies) == tries


def test_a_key_that_a_server_quotes_in_part_is_hidden():
    with MockApp(key="another") as app:
        client = HttpClient("the app", app.url, KEY, "X-API-Key")
        replies = [client.request_blocking("GET", "/info"), asyncio.run(client.request("GET", "/info"))]
    assert app.keys == [KEY, KEY]
    for reply in replies:
        assert reply.summary.startswith("401") and "[hidden]" in reply.summary
        assert "Zq7" not in reply.summary + repr(client)


def test_a_server_that_hangs_up_is_named_with_the_advice():
    with (
        MockApp(lambda body: None) as app,
        pytest.raises(UnreachableError, match=r"^the app can't be .*\. Start it\.$"),
    ):
        HttpClient("the app", app.url, advice="Start it.").request_blocking("POST", "/rollout", {})
