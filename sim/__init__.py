"""Simulation of a Verilog file: verification against the reference, and fast inference."""

from binsum.sim.simulation import run, run_with_flags
from binsum.sim.verification import Verdict, verify, verify_gates

__all__ = ["Verdict", "run", "run_with_flags", "verify", "verify_gates"]
