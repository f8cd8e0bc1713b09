"""Compare lm-eval's `local-completions` backend, pointed at kvrelay, with its `hf` backend.

Exits with 1 unless the accuracies are equal and every log-likelihood is within 0.05 a token.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

import lm_eval
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

TOLERANCE = 0.05
# Written and labelled by a model. The first ending is the right one.
ITEMS = [
    ("The capital of Japan is", "Tokyo", "Kyoto", "Seoul", "Beijing"),
    ("Water is made of hydrogen and", "oxygen", "carbon", "helium", "table salt"),
    ("A triangle has", "three sides", "four sides", "five sides", "no corners at all"),
    ("The planet closest to the Sun is", "Mercury", "Venus", "Mars", "the Earth"),
    ("Bees make", "honey", "milk", "silk thread", "paper money"),
    ("Seven times eight equals", "56", "54", "48", "64"),
    ("The author of Hamlet is", "William Shakespeare", "Charles Dickens", "Homer", "Jane Austen"),
    ("In French, a cup of coffee is", "un café", "un thé", "une crêpe", "un gâteau"),
    ("The largest ocean is the", "Pacific Ocean", "Atlantic Ocean", "Indian Ocean", "North Sea"),
    ("The day after Thursday is", "Friday", "Wednesday", "Saturday", "Monday"),
    ("In Python, a function is defined with the keyword", "def", "func", "fn", "function"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne", "Perth"),
    ("A spider has", "eight legs", "six legs", "four legs", "two wings"),
    ("The chemical symbol of gold is", "Au", "Ag", "Gd", "Go"),
    ("Ice melts at", "0 °C", "100 °C", "-40 °C", "32 °C"),
    ("The square root of 81 is", "9", "8", "3", "18"),
]


def evaluate(backend: str, arguments: str, data: Path) -> tuple[float, list[float]]:
    """The accuracy, and the log-likelihood of each ending in order."""
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    report = lm_eval.simple_evaluate(
        backend,
        arguments,
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        device="cpu",
        bootstrap_iters=0,
    )
    samples = sorted(report["samples"]["endings"], key=lambda sample: sample["doc_id"])
    scores = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    return report["results"]["endings"]["acc,none"], scores


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    url = parser.parse_args().url
    with urlopen(f"{url}/v1/models") as reply:
        model = json.load(reply)["data"][0]["id"]

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "endings.jsonl")
        rows = [{"start": start, "endings": endings, "label": 0} for start, *endings in ITEMS]
        data.write_text("\n".join(map(json.dumps, rows)))
        served = f"model={model},base_url={url}/v1/completions"
        accuracy, scores = evaluate("local-completions", served, data)
        hf_accuracy, hf_scores = evaluate("hf", f"pretrained={model},dtype=float32", data)

    encode = AutoTokenizer.from_pretrained(model).encode
    lengths = [len(encode(f"{s} {e}")) - len(encode(s)) for s, *endings in ITEMS for e in endings]
    gaps = [abs(a - b) / n for a, b, n in zip(scores, hf_scores, lengths, strict=True)]
    print(f"accuracy: kvrelay {accuracy:.4f}, hf {hf_accuracy:.4f}")
    mean = sum(gaps) / len(gaps)
    print(f"gap per token in {len(gaps)} endings: mean {mean:.4f}, most {max(gaps):.4f}")
    return 0 if accuracy == hf_accuracy and max(gaps) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
