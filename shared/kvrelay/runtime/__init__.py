"""What every process needs: settings, logs, a clock and a port. Internal."""
