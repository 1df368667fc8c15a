"""Analyses of how a one-layer model computes modulo P. docs/circuit.md explains each method.

All of them number the operands along the circle of `tasks.modular`, on which every operation
becomes an addition.
"""
