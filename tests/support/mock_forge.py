"""An HTTP server on loopback that mocks GitHub for the real `gh`, a deploy target and a webhook receiver."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.environment import run_git

PROJECT_URL = "http://github.localhost/shop/hats"  # The only host for which gh uses plain HTTP.
SHORT_WORKFLOW = '[stage.{name}]\nkind = "build"\n[stage.deliver]\nkind = "deliver"\n'


def write_short_workflow(extra_toml="", name="a"):
    """Write a workflow that builds `name` and delivers it, and return the flags that select it."""
    Path("short.toml").write_text(SHORT_WORKFLOW.format(name=name) + extra_toml)
    return "--workflow", "short.toml"


def select_fields(resource, *names):
    return {name: resource[name] for name in names}


class MockForge:
    """The state of the mock server: the resources and requests that it has received."""

    def __init__(self):
        self.url = ""
        self.pull_requests = []
        self.issues = []
        self.webhook_requests = []
        self.response_status = 200
        self.after_write = lambda: None  # Called after each write, before the response is sent.

    def add_remote(self, environment, monkeypatch):
        """Add and return a local bare repository as `origin`, which `gh` treats as a project on this forge."""
        remote = environment.directory / "remote.git"
        run_git(environment.directory, "clone", "-q", "--bare", "repo", str(remote))
        run_git(environment.repo, "remote", "add", "origin", f"{PROJECT_URL}.git")
        run_git(environment.repo, "config", "remote.origin.pushurl", str(remote))
        proxies = {"HTTP_PROXY": self.url, "HTTPS_PROXY": self.url, "NO_PROXY": "127.0.0.1"}
        login_variables = {
            "GH_TOKEN": "mock-token",
            "GH_HOST": "github.localhost",
            "GH_CONFIG_DIR": str(environment.directory / "gh"),
        }
        proxies |= {name.lower(): value for name, value in proxies.items()}
        for name, value in (proxies | login_variables).items():
            monkeypatch.setenv(name, value)
        return remote

    def handle_post(self, path, body):
        """Return the JSON response to a GraphQL query, or record a webhook request."""
        if not path.endswith("/graphql"):
            self.webhook_requests.append((path, body))
            self.after_write()
            return {}
        request = json.loads(body)
        query = request["query"]
        variables = request.get("variables")
        if "createPullRequest(" in query:
            node = self._create_resource(self.pull_requests, "pull", variables["input"])
            return {"data": {"createPullRequest": {"pullRequest": node}}}
        if "createIssue(" in query:
            node = self._create_resource(self.issues, "issues", variables["input"])
            return {"data": {"createIssue": {"issue": node}}}
        repository = self._query_repository(query, variables)
        if "RepositoryNetwork" in query:
            return {"data": {"viewer": {"login": "shop"}, "repo_000": repository}}
        return {"data": {"repository": repository}}

    def _create_resource(self, resources, url_segment, fields):
        url = f"{PROJECT_URL}/{url_segment}/{len(resources) + 1}"
        resources.append(fields | {"url": url, "state": "OPEN"})
        self.after_write()
        return {"id": "1", "url": url}

    def _query_repository(self, query, variables):
        """Return the fields of the GraphQL repository object that `query` selects."""
        if "pullRequests(" in query:
            nodes = [select_fields(request, "url", "state", "headRefName") for request in self.pull_requests]
            return {"pullRequests": {"nodes": nodes}}
        repository = {"hasIssuesEnabled": True}
        if "issues(" in query:
            repository["issues"] = {"nodes": [select_fields(issue, "url", "body") for issue in self.issues]}
        elif "issueOrPullRequest(" in query:
            repository["issue"] = select_fields(self.issues[variables["number"] - 1], "title", "body")
        else:
            repository |= {"id": "R", "name": "hats", "owner": {"login": "shop"}, "viewerPermission": "WRITE"}
            repository["defaultBranchRef"] = {"name": "main"}
        return repository


@contextmanager
def serve_mock_forge():
    """Yield a MockForge that is served on a free port."""
    forge = MockForge()

    class ForgeRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(forge.response_status, {})

        def do_POST(self):
            self.send_json(
                200, forge.handle_post(self.path, self.rfile.read(int(self.headers["Content-Length"])).decode())
            )

        def send_json(self, status, value):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ForgeRequestHandler) as server:
        server.handle_error = lambda *_: None  # Tests kill clients during requests.
        forge.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield forge
        finally:
            server.shutdown()
