"""The one pipeline of ``compile`` and ``sweep``: job, context, candidate, build files."""
