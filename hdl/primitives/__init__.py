"""RTL building blocks that the engines share. Each emits its hardware and knows its cost."""
