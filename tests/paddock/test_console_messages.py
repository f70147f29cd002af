"""Bad query parameters, empty downloads, the API reference, and links to Prefect."""

import re
from html import unescape
from uuid import uuid4

import prefect
from fastapi.testclient import TestClient
from prefect.server.api.server import create_ui_app
from prefect.settings import PREFECT_UI_STATIC_DIRECTORY, temporary_settings

from domain.submission.submission import ADMIN
from services.runs.dispatch import RUN_PATH
from tests.support.console import listed
from tests.support.in_process import ADA


def notices(response):
    return unescape(" ".join(re.findall(r'class="note" role="status">([^<]+)', response.text)))


def test_a_bad_parameter_gets_a_plain_message_and_the_others_are_kept(site):
    ada = site.browser(ADA)
    for path in ("/", "/judged", "/mine", "/compare"):
        for page in ("0", "x", "-1", "9" * 5000):
            response = ada.get(path, params={"page": page})
            assert response.status_code == 200
            assert "This is the first page" in notices(response), (path, page)
    bad = [
        "size=huge",
        "sort=x",
        "reverse=x",
        "page=0",
        "page=7",
        "search=%00",
        "developer_uid=%00",
    ]
    for query in bad:
        assert listed(ada, f"status=failed&{query}") == ["old-model_v3"], query
        assert query.partition("=")[0].removesuffix("_uid") in notices(ada.get(f"/?{query}"))
    assert "The judge “x” has no board" in notices(ada.get("/judged?judge=x"))
    assert notices(ada.get("/?page=1&size=&status=")) == ""

    refused = ada.get("/s/old-model_v1/preferences?format=xml&x=1")
    assert "The format “xml” cannot be used: it should be jsonl or csv." in refused.text
    assert 'href="/s/old-model_v1/preferences?x=1"' in refused.text


def test_every_empty_download_says_so_and_the_others_are_whole(site):
    ada = site.browser(ADA)
    [judging], [review] = site.ids["judging_id"], site.ids["review_id"]
    for page in ("/s/old-model_v3", f"/compare/{judging}", f"/compare/reviews/{review}"):
        for format in ("jsonl", "csv"):
            response = ada.get(f"{page}/preferences", params={"format": format})
            assert "Content-Disposition" not in response.headers
            assert "Nothing to download" in response.text and f'href="{page}"' in response.text
    for format in ("jsonl", "csv"):
        path = f"old-model_v1/preferences?format={format}"
        assert ada.get(f"/s/{path}").content == site.client(ADA).get(f"/models/{path}").content


def test_the_reference_marks_exactly_the_routes_that_refuse_developers(site):
    html = site.browser().get("/docs").text
    rows = re.findall(
        r'"pill">(\w+)</span> <code>([^<]+)</code>(.*?)<small>(.*?)</small>', html, re.S
    )
    assert all(summary.strip() for *_, summary in rows)
    marked = {(method, path) for method, path, mark, _ in rows if "admins only" in mark}

    documented = site.app.openapi()["paths"]
    assert len(rows) == sum(map(len, documented.values()))
    ada = site.client(ADA)
    refused = set()
    for method, template, path in site.routes():
        if operation := documented.get(template, {}).get(method.lower()):
            if template.endswith(("/teardown", "/redeploy")):  # Their runs would keep logs open.
                continue
            response = ada.request(method, path)
            if response.status_code == 403 and "admin" in response.text:
                refused.add((method, template))
                assert "Admins only." in " ".join(operation["description"].split()), template
    assert marked == refused
    assert ("POST", "/keys") in marked


def test_an_admin_can_go_back_from_an_action_that_was_refused(site):
    admin = site.browser(ADMIN)
    for referer, back in (("/s/old-model_v3", "/s/old-model_v3"), ("//else.where", "/else.where")):
        admin.headers["Referer"] = f"http://testserver{referer}"
        assert f'href="{back}">Go back' in admin.form("/s/old-model_v3/do/deactivate").text


def test_links_to_runs_open_the_current_ui_of_the_installed_prefect(tmp_path):
    with temporary_settings({PREFECT_UI_STATIC_DIRECTORY: str(tmp_path)}):
        ui = TestClient(create_ui_app(ephemeral=False), headers={"Accept": "text/html"})
    [script] = re.findall(
        r'<script[^>]* src="[^"]*/(assets/[^"]+)"', ui.get(f"{RUN_PATH}/{uuid4()}").text
    )
    assert (prefect.__ui_v2_static_path__ / script).exists()
