"""What a frontend shows of itself: metrics, logs, spans and the page's figures."""
