"""A chat endpoint that plays recorded searches, and fails as real ones do."""

import json
import random
import threading
import uuid
from collections import Counter, defaultdict


def completion(content, **fields):
    message = {"role": "assistant", "content": content, **fields}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    return 200, {"choices": [{"index": 0, "message": message}], "usage": usage}


def tool_call(name, call_id=None, raw=None, **arguments):
    function = {"name": name, "arguments": raw or json.dumps(arguments)}
    return {"id": call_id or uuid.uuid4().hex, "type": "function", "function": function}


class RecordedChat:
    FAULTS = ("rate limit", "crash", "overflow", "bad arguments", "no such tool", "silence", "text")

    def __init__(self, runs, faults=0.0):
        self.injected = Counter()
        self._faults, self._lock, self._met = faults, threading.Lock(), Counter()
        self._runs, self._started = defaultdict(list), Counter()
        self._kinds = iter(self.FAULTS * 100_000)
        for run in runs:
            self._runs[run.question].append(run)

    def __call__(self, body, _):
        with self._lock:
            return self._reply(body["messages"])

    def _reply(self, messages):
        question = messages[1]["content"]
        calls = [call["function"] for m in messages for call in m.get("tool_calls", [])]
        played = [a for call in calls if "run" in (a := json.loads(call["arguments"]))]
        place = f"{question} {len(played)}"
        self._met[place] += 1
        fault = None
        # Only after the first search, when there is something to shorten.
        if (
            played
            and self._met[place] % 4
            and random.Random(place + str(self._met[place])).random() < self._faults
        ):
            fault = next(self._kinds)
            if fault == "overflow" and not any("[docid" in m["content"] for m in messages):
                fault = "crash"
            self.injected[fault] += 1
        if fault and fault != "text":
            return _FAILURES[fault]
        if not played:  # runs may share a question, and then take turns
            self._started[question] += 1
        runs = self._runs[question]
        number = played[0]["run"] if played else self._started[question] % len(runs)
        for step in runs[number].searches[len(played) :][:1]:
            call = tool_call("search", query=step.query, run=number)
            if fault:
                written = f"<tool_call>{json.dumps(call['function'])}</tool_call>"
                return completion(f"{step.reasoning or ''}{written}")
            return completion(None, tool_calls=[call], reasoning_content=step.reasoning)
        return completion(f"<answer>{runs[number].answer}</answer>")


_FAILURES = {
    "rate limit": (429, {"error": {"message": "Slow down."}}),
    "crash": (500, {"error": {"message": "Out of memory."}}),
    "overflow": (400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}}),
    "bad arguments": completion(None, tool_calls=[tool_call("search", raw='{"query": "cut of')]),
    "no such tool": completion(None, tool_calls=[tool_call("browse", url="x")]),
    "silence": completion(None),
}
