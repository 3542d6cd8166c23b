"""Speed and memory, measured beside other tools. docs/benchmarks.md has the results."""
