"""A replica that a test controls, and a browser tab without a browser."""

import asyncio
import re
from html import unescape

import pytest

from domain.chat.conversation import Candidate, Reply
from services.context import Context


class ControlledReplica:
    """Answers "Re: MESSAGE". Tests set `error`, or `is_held` to make it take its time."""

    def __init__(self):
        self.asked = []  # conversations
        self.error = None
        self.is_held = False
        self.truncated = {}

    async def predict(self, request):
        self.asked.append(request.conversation)
        while self.is_held:
            await asyncio.sleep(0.01)
        if self.error:
            raise self.error
        text = f"Re: {request.conversation.chat_history[-1].message}"
        return Reply(
            **dict.fromkeys(("model_output", "model_input", "reward_input"), text),
            input_tokens=1,
            candidates=[Candidate(text=text, score=0, tokens=1, finish="stop")],
            truncated=self.truncated,
        )


@pytest.fixture
def replica(site, monkeypatch):
    """Stands in for every replica of `site`."""
    controlled = ControlledReplica()
    monkeypatch.setattr(Context, "replica", lambda *_: controlled)
    monkeypatch.setattr("paddock.console.chats.answering.RETRY_SECONDS", 0)
    return controlled


class Tab:
    """Shows one page of a `site.browser`, and posts that page's forms, however stale they are."""

    def __init__(self, browser, url):
        self._browser = browser
        self.open(url)

    def open(self, url):
        response = self._browser.get(url, follow_redirects=True)
        self.url = response.url.raw_path.decode()
        self.status = response.status_code
        self.html = response.text
        return self

    def reload(self):
        return self.open(self.url)

    def post(self, action, **typed):
        """Post the form whose action matches. Every post must be answered by a redirect."""
        path, form = re.search(rf'action="({action})"(.*?)</form>', self.html, re.S).groups()
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)
        fields = {name: unescape(value) for name, value in hidden}
        response = self._browser.post(path, data=fields | typed)
        assert response.status_code == 303, response.text
        return self.open(response.headers["Location"])

    def send(self, message):
        return self.post(r"/arena/battles|/s/[^/]+/play", message=message)

    def vote(self, label):
        return self.post(r"/arena/battles/\w+/vote", vote=label)

    @property
    def messages(self):
        found = re.findall(r'<li class="(?:mine|theirs)"><span.*?</span>(.*?)</li>', self.html)
        return list(map(unescape, found))

    @property
    def draft(self):
        return unescape(re.search(r'name="message" value="([^"]*)"', self.html)[1])

    def __contains__(self, text):
        return text in unescape(self.html)
