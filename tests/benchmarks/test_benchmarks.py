"""Every script in benchmarks/ runs on a tiny input. Its figures mean nothing here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CORPUS, DEMO
from pdfs import pdf
from real_servers import PREFIX

from iter_plugins.evaluation.questions import read_runs
from iter_plugins.training.groups import write_lines

FOLDER = Path(__file__).parents[2] / "benchmarks"
SCRIPTS = {  # its arguments, and words of its last line
    "agent_faults": ("agents --out out", "Injected"),
    "agent_loops": ("agents", "3 of 3 runs identical"),
    "bad_days": ("agents", "0 without hits"),
    "build_musique": ("public.jsonl public.jsonl --out built", "2 passages"),
    "cluster": ("speed agents", "A bare query"),
    "conservation": ("html", "100.00% of 11 words"),
    "definitions": (f"{FOLDER} --count 5", "right line: 100"),
    "devices": ("--device cpu --vectors 300", "Searching 300 vectors"),
    "filings": ("filings", "evidence page"),
    "find": ("agents --large large --passages 300", "filter, a range"),
    "first_answer": ("html", "Unchanged"),
    "flywheel": ("agents --runs 24 --min-questions 2", "learn's model"),
    "followups": ("agents --other agents", "after unrelated turns"),
    "jobs": ("agents", "one job: 87% distinct"),
    "kills": ("--kills 2", "No loss"),
    "long_runs": ("agents", "in_an_agent"),
    "manual": ("html", "shows the setting: 1.000"),
    "prefix": ("--tiny", "history-first"),
    "ranker": (". indexes", "Without link_back"),
    "reading": ("--paragraphs 10", " x"),
    "scale": ("--work scale --block 150", "3000x384"),
    "scifact": ("beir", "nDCG@10 1.0000"),
    "served": ("agents", "40 of 40"),
    "soak": ("langchain --runs 200", "'foreign history': 0"),
    "soak_jobs": ("langchain --jobs 100", "'foreign history': 0"),
    "speed": ("agents", "Indexing"),
    "tool_text": ("agents", "Making the text"),
    "training_memory": ("--tiny", "GB with all"),
    "words_first": ("agents", "Words alone"),
    "wrapped": ("agents", "LlamaIndex FAISS"),
    "wrapped_async": ("", "A vector store"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for name in ("agents", "musique", "banking", "beir"):
        shutil.copytree(DEMO, data / name)
        write_lines(data / name / "train.jsonl", map(train_run, CORPUS))
    turns = [{"role": "user", "content": "Tell me of the town."}]
    write_lines(
        data / "agents" / "questions.jsonl", [train_run(p) | {"turns": turns} for p in CORPUS[:4]]
    )
    write_lines(data / "beir" / "queries.jsonl", [{"_id": "q", "text": "small falcon"}])
    (data / "beir" / "qrels").mkdir()
    (data / "beir" / "qrels" / "test.tsv").write_text("query-id\tcorpus-id\tscore\nq\tbird\t1\n")
    (data / "filings" / "filings").mkdir(parents=True)
    rows = ["Balance Sheet", "2031 2030", "Total assets 1,200 900", "Net income 300 200"]
    (data / "filings" / "filings" / "A_2031.pdf").write_text(pdf(rows))
    question = {"question": "What are the total assets?", "evidence": [["A_2031", 1]]}
    write_lines(data / "filings" / "questions.jsonl", [question])
    (data / "html").mkdir()
    (data / "html" / "runtime-config-a.html").write_text(
        '<dl><dt id="GUC-A"><span class="term"><code class="varname">work_mem</code> (integer)'
        "</span><dd><p>Sets work_mem, the memory for a sort.</dl>"
    )
    paragraphs = [{"idx": n, "title": "T", "paragraph_text": f"Text {n}"} for n in range(2)]
    steps = [
        {"question": "Green >> performer", "answer": "Hillage", "paragraph_support_idx": 1},
        {"question": "#1 >> spouse", "answer": "Giraudy", "paragraph_support_idx": 0},
    ]
    item = {"id": "a", "question": "Who?", "answer": "Giraudy", "paragraphs": paragraphs}
    write_lines(data / "public.jsonl", [item | {"question_decomposition": steps}])
    return data


def train_run(passage):
    search = {"query": passage["title"], "opened": [passage["id"]]}
    question = f"What is said of {passage['title']}?"
    return {
        "id": passage["id"],
        "question": question,
        "searches": [search],
        "evidence": [[passage["id"]]],
    }


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.py")} - {"common"}))
def test_the_script_runs(data, name):
    if name == "cluster" and not PREFIX.exists():
        pytest.skip("Needs OpenSearch, which make test-servers installs.")
    arguments, words = SCRIPTS[name]
    command = [sys.executable, FOLDER / f"{name}.py", *arguments.split()]
    output = subprocess.check_output(command, cwd=data, text=True, timeout=900)
    assert words in output.strip().splitlines()[-1]
    if name == "served":
        assert output.count("the same text in 3 of 3 runs") == 2
    if name == "build_musique":
        [run] = read_runs(data / "built" / "test.jsonl")
        assert [search.query for search in run.searches] == ["Green performer", "Hillage spouse"]
