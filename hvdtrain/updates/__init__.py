"""Turns a script's gradients into an update of its weights.

This package sums dense and sparse gradients over the ranks, and runs the optimizer before low-bit
quantization.
"""
