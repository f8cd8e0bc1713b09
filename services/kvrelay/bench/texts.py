"""The text that the workloads in text_workloads.py send. It was written for them.

Changing any of it changes their figures, so that results no longer compare with earlier ones.
"""

SYSTEM = "You are a helpful assistant."

PROSE = (
    "Explain why the sky is blue by day and red at sunset.",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Write an email to my landlord asking when the broken heating will be repaired.",
    "What were the main causes of the Industrial Revolution?",
    "I am visiting Lisbon for two days. How should I spend them?",
    "Explain how vaccines work to someone who has never studied biology.",
    "What should I think about before adopting a dog?",
    "Describe how bread is made, from the field to the table.",
    "Is it better to rent or to buy a home? Give both sides.",
    "Write a toast for my sister's wedding. She is a nurse and loves sailing.",
    "Why do we have seasons, and why are they reversed south of the equator?",
    "How can I get better at speaking in public?",
    "Describe a busy market in the early morning.",
    "What is inflation, and why do central banks care about it?",
    "Write a review of a small restaurant with good soup and slow service.",
    "How do bees find flowers and tell each other where they are?",
    "Explain the rules of chess to a beginner.",
    "What made the printing press so important?",
)

CODE = (
    "Write a Python function that merges two sorted lists into one sorted list.",
    "Write a Python class for a bank account, with deposits, withdrawals and a balance.",
    "Write a JavaScript function that counts how often each word occurs in a string.",
    "Write a C function that reverses a linked list.",
    "Write a Python script that reads a CSV file and prints the mean of each column.",
    "Write a Java method that checks whether the brackets in a string are balanced.",
)

_INVENTORY = '''\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("the count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"too few of {name} are in stock")
        self.items[name] -= count

    def running_low(self, limit=5):
        """The names that should be ordered again, in alphabetical order."""
        return sorted(name for name, left in self.items.items() if left < limit)
'''

_RETRY = """\
async function fetchWithRetry(url, options = {}) {
  let delay = 100;
  for (let attempt = 1; attempt <= 3; attempt++) {
    try {
      const response = await fetch(url, options);
      if (response.status < 500) {
        return response;
      }
      console.warn(`attempt ${attempt} got status ${response.status}`);
    } catch (error) {
      console.warn(`attempt ${attempt} failed: ${error.message}`);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay *= 2;
  }
  throw new Error(`giving up on ${url}`);
}
"""

_REPORT = '''\
import csv
import sys


def read_totals(path):
    """Sum the amounts of a ledger by category."""
    totals = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            category = row["category"].strip().lower()
            totals[category] = totals.get(category, 0.0) + float(row["amount"])
    return totals


def main():
    totals = read_totals(sys.argv[1])
    for category in sorted(totals, key=totals.get, reverse=True):
        print(f"{category:20} {totals[category]:10.2f}")
'''

EDITS = tuple(
    f"```{language}\n{file}```\n\n{change} Reply with the whole file and nothing else."
    for language, file, change in (
        ("python", _INVENTORY, "Rename the attribute `items` to `stock` in this file."),
        ("javascript", _RETRY, "Change this file to make 5 attempts, with a first delay of 250."),
        ("python", _REPORT, "Rename the function `read_totals` to `sum_ledger` in this file."),
    )
)

AGENT_SYSTEM = (
    "You are a coding agent in a Python repository. In each turn, say briefly what you have "
    "learnt, and then give one shell command. Its output comes in the next message."
)
AGENT_TASK = "The monthly report crashes on March's ledger. Find the cause and fix it."
AGENT_OUTPUTS = (
    "$ ls\nREADME.md  inventory.py  ledgers  report.py  tests",
    f"$ cat report.py\n{_REPORT}",
    "$ python report.py ledgers/march.csv\nTraceback (most recent call last):\n"
    '  File "report.py", line 11, in read_totals\n'
    "ValueError: could not convert string to float: '1,250.00'",
    '$ head -5 ledgers/march.csv\ndate,category,amount\n2024-03-01,Rent,"1,250.00"\n'
    "2024-03-02,Groceries,84.17\n2024-03-04,Travel,31.50\n2024-03-04,groceries ,12.08",
    f"$ cat inventory.py\n{_INVENTORY}",
    "$ git log --oneline -3\n9c41e07 Add March's ledger\n5b2f8d1 Sort the report by amount\n"
    "e7a03c6 Ignore the case of categories",
    "$ python -m pytest -q\n..F.\nFAILED tests/test_report.py::test_thousands - ValueError\n"
    "1 failed, 3 passed in 0.04s",
)
