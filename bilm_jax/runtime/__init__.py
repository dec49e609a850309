"""The process: joining others, signals, the watchdog and XLA's flags."""
