"""Benchmarks and the chaos run. README.md gives the method and the figures."""
