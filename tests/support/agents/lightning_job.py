"""Runs Agent Lightning's server, controller and rollout manager against a scripted model server.

python -m support.agents.lightning_job MODEL DIRECTORY
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = "lightning-key-0123456789"


def post(url, body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


class Agent:
    def run(self):
        url, task = os.environ["AGL_OPENAI_BASE_URL"] + "/chat/completions", os.environ["TASK"]
        if task == "refused":
            with suppress(urllib.error.HTTPError):
                post(url, {"messages": [{"role": "user", "content": "too long"}]})
        messages = [{"role": "user", "content": task}]
        while (reply := post(url, {"messages": messages})["choices"][0]["message"]).get("tool_calls"):
            assert task != "crashes"
            (call,) = reply["tool_calls"]
            total = sum(json.loads(call["function"]["arguments"])["terms"])
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": f"The sum is {total}."}]
        for value in (0.0, len(task) / 16):
            post(os.environ["AGL_EVENT_URL"], {"event_type": "reward", "data": {"value": value}})


def scripted_model(tokenizer):
    """Answers as vLLM does with `return_token_ids`. For the task "retokenised" it spells its call letter by letter."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            task, function = messages[0]["content"], {"name": "add", "arguments": '{"terms": [2, 3]}'}
            reply = {"role": "assistant", "content": "It is 5."}
            if len(messages) == 1:
                reply |= {
                    "content": "You are at",
                    "tool_calls": [{"id": "c1", "type": "function", "function": function}],
                }
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            text = tokenizer.apply_chat_template([*messages, reply], tokenize=False).removeprefix(prompt).rstrip("\n")
            pieces = [*text[:3], text[3:]] if task == "retokenised" else [text]
            ids = [token for piece in pieces for token in tokenizer.encode(piece)]
            choice = {
                "message": reply,
                "token_ids": ids,
                "logprobs": {"content": [{"logprob": -(token % 16) / 8} for token in ids]},
                "finish_reason": "tool_calls" if "tool_calls" in reply else "stop",
            }
            body = {"prompt_token_ids": tokenizer.encode(prompt), "choices": [choice]}
            self.send_response(400 if task == "too long" else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"error": "The prompt is too long."} if task == "too long" else body).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def main(model, directory):
    from agentlightning.hooks import load_hooks
    from agentlightning.verl.agl_rollout_manager import AglRolloutManager
    from transformers import AutoTokenizer

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    (directory / "hooks.py").write_text(
        "from rollscope.integrations.agents import lightning\n"
        "class Hooks(lightning.RecordingHooks):\n"
        f"    run, tokenizer, server, key = {(str(directory / 'runs/project/experiment'), model, url, KEY)!r}\n"
        "    def on_succeeded(self, *arguments):\n"
        "        for _ in range(2):  # as for a rollout that asynchronous training carries over\n"
        "            super().on_succeeded(*arguments)\n"
    )
    hooks = load_hooks(str(directory / "hooks.py"))
    hooks.on_startup()

    def start(module, *overrides):
        subprocess.Popen([sys.executable, "-m", f"agentlightning.{module}", *overrides])

    start("server", "host=127.0.0.1", f"port={port}", f"key={KEY}", "default_proxy.model_name=policy")
    start(
        "controller",
        "runner_type=local",
        f"agl_server.url={url}",
        f"agl_server.key={KEY}",
        "local_runner.poll_interval=0.3",
    )
    while True:
        with suppress(OSError), urllib.request.urlopen(f"{url}/healthz"):
            break
        time.sleep(0.2)

    address, completed = scripted_model(AutoTokenizer.from_pretrained(model)), []
    batches = [(1, True, ["plain", "adds"]), (1, False, ["checks"]), (2, True, ["retokenised", "refused", "crashes"])]
    for step, is_train, tasks in batches:
        manager = AglRolloutManager(
            agl_base_url=url,
            agl_key=KEY,
            model="policy",
            step=step,
            train_rollout_n=2,
            poll_interval_seconds=0.2,
            hooks=hooks,
            local_agent_class="support.agents.lightning_job:Agent",
            local_env_map={"TASK": "input.task"},
        )
        manager.register_model([address])
        completed += manager.enqueue_and_wait_until_completed({"task": tasks}, is_train=is_train)
    (directory / "completed.json").write_text(json.dumps([rollout.model_dump(mode="json") for rollout in completed]))
    hooks.recorder.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
