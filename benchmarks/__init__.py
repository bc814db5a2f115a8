"""What being right costs. Run `python -m benchmarks --help`."""
