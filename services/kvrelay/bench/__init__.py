"""`kvrelay bench`: measures any OpenAI-compatible server from outside.

session.py takes servers through their measurements in turn. One measurement is a workload
(workload.py) that sends requests (arrivals.py, prompts.py) through client.py: of random ids
(workloads.py, with trace.py and goodput.py) or of real text (text_workloads.py, texts.py).
summary.py reduces the streams to figures, results.py keeps them, and table.py and plot.py show
them.
"""
