"""Technology mapping: integer arithmetic as compressor trees of LUTs and carry chains."""
