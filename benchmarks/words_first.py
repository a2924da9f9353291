"""Evidence recall with all vectors, with half of them, and with words alone."""

from common import index_for, mean_recall, parser, stored

from iter_plugins import Index, Searcher
from iter_plugins.evaluation.questions import read_runs
from iter_plugins.evaluation.replay import play

options = parser(__doc__)
options.add_argument("--split", default="test")
options.add_argument("-k", type=int, default=3)
arguments = options.parse_args()
runs = read_runs(arguments.data / f"{arguments.split}.jsonl")

whole = index_for(arguments)
passages, vectors = stored(whole)
middle = len(passages) // 2
half = Index.create(None, whole.model)
half.add(passages[:middle], vectors=vectors[:middle])
half.add(passages[middle:], encode="later")
words = Index.create(None, model=None)
words.add(passages)
for name, index in (("All vectors", whole), ("Half", half), ("Words alone", words)):
    searcher = Searcher(index, arguments.k)
    print(f"{name}: {mean_recall(runs, [play(searcher, run) for run in runs]):.3f}", flush=True)
