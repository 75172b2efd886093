"""Output files: Verilog, a C header, and what a larger project needs beside them."""
