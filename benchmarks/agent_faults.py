"""`evaluate` against a loopback server that plays a replay set and injects faults."""

from pathlib import Path

from common import index_for, parser
from loopback import serving
from recorded_chat import RecordedChat

from iter_plugins.cli.evaluate import evaluate
from iter_plugins.evaluation.questions import read_runs

options = parser(__doc__)
options.add_argument("--out", type=Path, required=True, help="A new folder for the runs.")
arguments = options.parse_args()
questions, index = arguments.data / "test.jsonl", index_for(arguments)
chat = RecordedChat(read_runs(questions), faults=0.25)
with serving(chat) as url:
    for name in ("bm25", "dense", "ours"):  # apart, as runs that share a question take turns
        evaluate(questions, index.path, "recorded", arguments.out, url, [name], k=3)
print("Injected:", dict(chat.injected))
