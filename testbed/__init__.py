"""Throwaway clusters on one Linux machine, for the tests and benchmarks."""
