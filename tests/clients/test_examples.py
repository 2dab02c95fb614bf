"""Each example host, from its installed package, against a scripted model."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

APP = Path.cwd()
HOSTS = {"python": [sys.executable, APP / "host.py"], "typescript": ["node", APP / "host.js"]}
BUILD = {"command": "until [ -e go ]; do sleep 0.02; done; echo built-$((6 * 7)) in $PWD", "run_in_background": True}


def calls(arguments):
    function = {"name": "Bash", "arguments": arguments}
    return {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}


@pytest.mark.parametrize("language", HOSTS)
def test_a_background_ending_wakes_the_model(language, tmp_path):
    replies = [calls("{broken"), calls(json.dumps(BUILD)), {"content": "Started."}, {"content": "It is built."}]
    requests = []

    # The examples ask for whole replies, which the streaming provider in tests/docs does not give.
    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            if len(requests) == 3:
                (tmp_path / "go").touch()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", **replies.pop(0)}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        env = {**os.environ, "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1", "OPENAI_MODEL": "scripted"}
        try:
            said = subprocess.check_output([*HOSTS[language], "Build it"], env=env, text=True, timeout=30)
        finally:
            model.shutdown()

    assert said == "Started.\nIt is built.\n"
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in requests[0]["tools"]}
    assert json.dumps(schemas["Bash"]["properties"]["command"]["minLength"]) == "1"
    prompt, mistake, started, woken = (request["messages"][-1] for request in requests)
    assert prompt == {"role": "user", "content": "Build it"}
    assert "JSON object" in mistake["content"]
    assert started["tool_call_id"] == "call_1" and "bash-" in started["content"]
    assert woken["role"] == "user" and f"built-42 in {tmp_path}" in woken["content"]
