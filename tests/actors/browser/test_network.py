"""What a page in a real Chromium reaches, against servers that the test starts on loopback."""

import os
import select
import socket

import pytest

from shipfold.actors.browser import chromium
from shipfold.actors.browser.tools import ClickArguments, OpenArguments, open_browser_session
from shipfold.actors.review.judge_browser import serve_commit
from tests.support.mock_site import serve_site
from tests.support.task_fixture import open_task_context

pytestmark = pytest.mark.skipif(
    not chromium.find_chromium() and not os.environ.get("CI"), reason="requires Chromium"
)

SERVER = """
import http.server, os
class RedirectRequestHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/redirect":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "http://127.0.0.1:TCP_PORT/")
        self.end_headers()
http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), RedirectRequestHandler).serve_forever()
"""
PAGE = """<title>Requests</title><script type="module">
const options = () => ({mode: "no-cors", signal: AbortSignal.timeout(3000)})
const peer = new RTCPeerConnection({iceServers: [
  {urls: "stun:127.0.0.1:UDP_PORT"},
  {urls: "turn:127.0.0.1:TCP_PORT?transport=tcp", username: "user", credential: "password"},
]})
peer.createDataChannel("data")
await peer.setLocalDescription()
new WebSocket("ws://127.0.0.1:TCP_PORT")
const urls = ["http://localhost:TCP_PORT", "http://127.0.0.2:TCP_PORT", "/redirect", "GRANTED_URL"]
await Promise.allSettled(urls.map(url => fetch(url, options())))
await new Promise(resolve => {
  peer.onicegatheringstatechange = () => peer.iceGatheringState == "complete" && resolve()
  setTimeout(resolve, 1000)
})
document.body.innerHTML = "<button>Finished</button>"
</script>"""


@pytest.mark.parametrize("network", ["restricted", "false", "true"])
async def test_page_requests_follow_network_policy(environment, network):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp_server,
        socket.socket(type=socket.SOCK_DGRAM) as udp_server,
        serve_site({"/": "granted"}) as granted,
    ):
        udp_server.bind(("127.0.0.1", 0))
        tcp_port = tcp_server.getsockname()[1]
        with socket.create_server(("127.0.0.2", tcp_port)) as other_host:
            page = PAGE.replace("UDP_PORT", str(udp_server.getsockname()[1])).replace("GRANTED_URL", granted.url)
            files = {"index.html": page, "server.py": SERVER}
            environment.commit_files(
                {name: text.replace("TCP_PORT", str(tcp_port)) for name, text in files.items()}
            )
            settings = ("--set", f"sandbox.network={network}", "--set", f'sandbox.hosts=["{granted.address}"]')
            async with (
                open_task_context(environment, *settings) as context,
                open_browser_session(context.host_settings, context.bus.blobs) as session,
            ):
                with socket.create_server(("127.0.0.1", 0)) as placeholder:
                    context.ports = (placeholder.getsockname()[1],)
                tools = session.build_tools(
                    lambda _: serve_commit(context, context.run.start_event.base, "python3 server.py")
                )
                handlers = {tool.name: tool.handler for tool in tools}
                text = (await handlers["browser_open"](OpenArguments())).text
                text += (await handlers["browser_click"](ClickArguments("text=Finished"))).text
            servers = [tcp_server, udp_server, other_host]
            contacted_servers = select.select(servers, [], [], 0)[0]
    assert contacted_servers == (servers if network == "true" else [])
    assert bool(granted.requests) == (network != "false")
    assert (f'sandbox.hosts=["127.0.0.2:{tcp_port}"]' in text) == (network != "true")
