"""A small agent that speaks ACP. It repeats all that it has been told; `ask` makes it seek permission first,
and `work` makes it go on until it is cancelled."""

import json
import pathlib
import sys

loadable = "--forgetful" not in sys.argv
history = pathlib.Path("history")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(**fields):
    send(method="session/update", params={"sessionId": "s", "update": fields})


def say(text):
    update(sessionUpdate="agent_message_chunk", content={"type": "text", "text": text})


def receive():
    """The next message, or None if that cancels the prompt."""
    message = json.loads(sys.stdin.readline())
    return None if message == {"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": "s"}} else message


print("a banner that is no message", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    result = {}
    if request["method"] == "initialize":
        result = {"protocolVersion": 2 if "--future" in sys.argv else 1, "agentCapabilities": {"loadSession": loadable}}
    elif request["method"] == "session/new":
        history.write_text("")
        result = {"sessionId": "s"}
    elif request["method"] == "session/load":
        say("replayed")
    else:
        prompt = request["params"]["prompt"][0]["text"].replace("\n\n", " ")
        if prompt.endswith("crash"):
            sys.exit("it broke")
        if prompt.endswith("work"):
            say("working, ")
            say("cancelled" if receive() is None else "confused")
            send(id=request["id"], result={"stopReason": "cancelled"})
            continue
        if prompt.endswith("ask"):
            update(sessionUpdate="tool_call", toolCallId="t", title="Delete it", rawInput="x" * 50_000 * ("--long" in sys.argv))
            kinds = ["allow_once", "reject_once"]
            options = [{"optionId": kind, "name": kind.split("_")[0], "kind": kind} for kind in kinds]
            asked = {"sessionId": "s", "toolCall": {"toolCallId": "t"}, "options": options}
            send(id="p", method="session/request_permission", params=asked)
            reply = receive()
            if reply is None:
                say("permission " + receive()["result"]["outcome"]["outcome"])
                send(id=request["id"], result={"stopReason": "cancelled"})
                continue
            prompt += " " + reply["result"]["outcome"]["optionId"]
        history.write_text(history.read_text() + prompt + ";")
        say(history.read_text())
        result = {"stopReason": "end_turn"}
    send(id=request["id"], result=result)
