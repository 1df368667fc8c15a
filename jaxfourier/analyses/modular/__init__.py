"""How does a one-layer model compute modulo P? docs/circuit.md gives each method.

Everything here works on the circle of `tasks.modular`, where each operation is an addition.
"""
