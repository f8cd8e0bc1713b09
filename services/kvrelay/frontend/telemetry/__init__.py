"""What a frontend shows of itself: metrics, logs, spans and the page's figures.

observer   turns tokens and room events into stats, log lines and spans
metrics    those stats, and their Prometheus form
pressure   which pool is the bottleneck
absences   workers that are lost or starting, for the page
timeline   recent sub-requests, for the page
trends     recent latency and throughput, for the page
"""
