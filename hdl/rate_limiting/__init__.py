"""An unrolled or streaming engine behind another input port, or at a longer interval."""
